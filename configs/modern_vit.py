"""A ViT with the parts of recent papers and no convolutional stem, on the compute of mini_vit.

python main.py --config=modern_vit --workdir=/tmp/modern_vit
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("mini_vit_tuned")
    config.model.width = 96  # Narrow and deep costs less for each image, and so buys epochs.
    config.model.depth = 6
    config.model.mlp_ratio = 2.0
    config.model.patch_overlap = 1
    config.model.positions = "sincos+relative"
    config.init.positions = "random"  # The default: there is no table of positions to set.
    config.model.pool = "attention"
    config.train.image_sizes = (24, 32)  # 36 tokens, then 64.
    config.train.epochs = 40
    config.train.eval_every_epochs = 5
    return config
