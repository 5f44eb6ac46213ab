"""The CNN baseline: the recipe and the budget of hybrid, with no Transformer.

python main.py --config=resnet --workdir=/tmp/resnet
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config, load_config


def get_config() -> ConfigDict:
    config = load_config("hybrid")
    unset = default_config()
    config.model = unset.model
    config.init = unset.init
    config.model.name = "resnet"
    config.stem.channels = (32, 80, 176)
    config.stem.residual_layers = (1, 1, 2)
    config.init.convolutions = "identity"
    return config
