"""The hybrid with relative attention and a growing resolution, on the reference's compute.

python main.py --config=modern_hybrid --workdir=/tmp/modern_hybrid
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("hybrid")
    config.stem.residual_layers = (1, 1, 1)
    config.model.mlp_ratio = 2.5
    config.model.positions = "sincos+relative"
    config.init.positions = "random"  # The default: there is no table of positions to set.
    config.train.image_sizes = (24, 32)
    config.train.epochs = 38
    config.train.eval_every_epochs = 5
    return config
