"""The recipe of few_labels, to fine-tune a model that mae or simclr pretrained on CIFAR-10.

python main.py --config=few_labels_tune --config.init_from=/tmp/mae --workdir=/tmp/tuned

Without `init_from`, it trains Mini-ViT from scratch.
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config, load_config


def get_config() -> ConfigDict:
    config = load_config("few_labels")
    unset = default_config()
    config.model = unset.model
    config.stem = unset.stem
    config.init = unset.init
    config.train.epochs = 100
    config.train.eval_every_epochs = 20
    config.optimizer.muon_learning_rate = 0.005
    config.optimizer.learning_rate = 1e-3
    return config
