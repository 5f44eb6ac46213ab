"""A small hybrid on 4,000 of CIFAR-10's labels: the baseline for simclr and semi_supervised.

python main.py --config=few_labels --workdir=/tmp/few_labels

This is a study that trains from scratch. If you have few labels of your own, use `classify`.
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("hybrid")
    config.data.labelled = 4000
    config.data.score_test = False  # Scored on `val`. At the end: evaluate RUN --split=test.
    config.stem.channels = (24, 64, 128)  # Half of hybrid's cost buys twice as many views.
    config.stem.residual_layers = (0, 1, 0)
    config.model.depth = 2
    config.model.mlp_ratio = 2.0

    config.augment.randaugment_ops = 2
    config.train.epochs = 660
    config.train.eval_every_epochs = 60
    return config
