"""Several tags for each image: a sigmoid for each, on frozen DINOv2-S features.

python main.py --config=multi_label --config.data.source=TABLE.csv --workdir=/tmp/tags
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    return load_config("linear_probe", {"task": "multi_label"})
