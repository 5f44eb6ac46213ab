"""The linear probe of the papers: a linear head on the last block of a frozen DINOv2-S.

python main.py --config=linear_probe --config.data.source=FOLDER --workdir=/tmp/probe
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config, resolve
from vit_jax.transfer.config import HEAD_TRAINING


def get_config() -> ConfigDict:
    config = resolve(default_config(), HEAD_TRAINING)  # Only a task of your own needs these keys.
    config.init_from = "hf:facebook/dinov2-small"
    config.transfer.method = "linear_probe"
    config.data.source = "tfds:cifar10"
    config.transfer.image_size = 196  # It is rounded to whole patches. The time goes with the area.
    config.transfer.resize = "crop"

    config.augment.crop_padding = 0
    config.augment.flip = "none"
    config.runtime.tensorboard = False  # There are no curves to show.
    return config
