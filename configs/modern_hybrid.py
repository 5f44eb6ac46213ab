"""modern_vit with convolutions in place of its first two blocks, on the compute of mini_vit.

python main.py --config=modern_hybrid --workdir=/tmp/modern_hybrid
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("modern_vit")
    config.stem.whiten_stride = 1
    config.stem.channels = (24, 80)  # 32x32 -> 16x16 -> 8x8: 64 tokens, where `hybrid` has 16.
    config.stem.residual_layers = (1, 1)
    config.init.convolutions = "identity"
    config.model.patch_size = 1
    config.model.patch_overlap = 0
    config.model.whiten = False
    config.model.depth = 4
    config.train.epochs = 37
    config.train.accumulate = 4  # BatchNorm's batch, and what fits in a CPU's cache.
    return config
