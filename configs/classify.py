"""Your own images, in a minute: a linear head on whichever frozen DINOv2-S features suit them.

python main.py --config=classify --config.data.source=FOLDER --workdir=/tmp/classifier
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("linear_probe")
    config.transfer.features = "auto"
    config.transfer.resize = "squash"  # The model sees the whole image, however long it is.
    config.transfer.precision = "auto"
    return config
