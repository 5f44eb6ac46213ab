"""A class for every pixel, from a few masks: a small head on frozen DINOv2-S features.

python main.py --config=segmentation --config.data.source=FOLDER --workdir=/tmp/segmenter
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config("segmentation")
    config.init_from = "hf:facebook/dinov2-small"
    config.transfer.method = "linear_probe"  # Each image's patch features are computed once.
    config.transfer.image_size = 518  # The area. The shape follows that of the training images.

    config.augment.crop_padding = 0
    config.augment.flip = "none"
    config.train.steps = 900
    config.train.batch_size = 4
    config.train.eval_every_epochs = 0
    config.optimizer.learning_rate = 3e-3
    config.optimizer.warmup_steps = 50
    return config
