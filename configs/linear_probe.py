"""Your own images, fast: a linear head on frozen DINOv2-S features.

python main.py --config=linear_probe --config.data.source=FOLDER --workdir=/tmp/probe
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.init_from = "hf:facebook/dinov2-small"
    config.transfer.method = "linear_probe"
    config.data.source = "tfds:cifar10"
    config.transfer.image_size = 196  # Any multiple of 14 works. The time goes with the area.
    config.transfer.resize = "crop"

    config.augment.crop_padding = 0
    config.augment.flip = "none"
    config.train.epochs = 50
    config.train.eval_every_epochs = 10
    config.train.checkpoint_every = 100_000  # The features are cached, and the rest takes seconds.
    config.optimizer.learning_rate = 1e-3
    return config
