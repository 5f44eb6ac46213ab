"""A number for each image, such as an age or a price, from frozen DINOv2-S features.

python main.py --config=regression --config.data.source=TABLE.csv --workdir=/tmp/regression
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    return load_config("linear_probe", {"task": "regression"})
