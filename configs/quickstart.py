"""A tiny ViT on 8x8 digits, to check the installation: offline, and done in under a minute.

python main.py --config=quickstart --workdir=/tmp/quickstart
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "digits"
    config.data.image_size = 8

    config.model.patch_size = 4
    config.model.width = 64
    config.model.depth = 2
    config.model.mlp_ratio = 2.0
    config.init.positions = "sincos"
    config.init.attention = "mimetic"

    config.augment.crop_padding = 1
    config.augment.flip = "none"  # A mirrored digit is not the same digit.
    config.train.epochs = 100
    config.train.batch_size = 64
    config.train.label_smoothing = 0.1
    config.train.log_every = 23
    config.train.eval_every_epochs = 10
    config.optimizer.learning_rate = 2e-3
    return config
