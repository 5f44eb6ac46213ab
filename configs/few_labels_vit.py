"""A plain ViT on 4,000 of CIFAR-10's labels: the baseline for mae.

python main.py --config=few_labels_vit --workdir=/tmp/few_labels_vit

This is a study that trains from scratch. If you have few labels of your own, use `classify`.
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("few_labels_tune")
    config.model.pool = "mean"
    config.model.whiten = True  # Whitening and these learning rates are mini_vit_tuned's.
    config.optimizer.muon_learning_rate = 0.01
    config.optimizer.learning_rate = 3e-3
    config.train.epochs = 240  # The compute of mae and few_labels_tune together.
    config.train.eval_every_epochs = 40
    return config
