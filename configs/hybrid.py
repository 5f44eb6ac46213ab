"""Convolutions, then a Transformer: under 1M parameters, on the compute of mini_vit.

python main.py --config=hybrid --workdir=/tmp/hybrid
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "tfds:cifar10"
    config.data.image_size = 32

    config.stem.whiten_stride = 1
    config.stem.channels = (32, 80, 128)  # 32x32 -> 16x16 -> 8x8 -> 4x4: 16 tokens.
    config.stem.residual_layers = (1, 1, 0)
    config.model.patch_size = 1
    config.model.width = 128
    config.model.depth = 4
    config.model.mlp_ratio = 3.0
    config.model.pool = "mean"
    config.init.convolutions = "identity"
    config.init.positions = "sincos"
    config.init.branches = "zero"

    config.augment.crop_padding = 3
    config.augment.flip = "alternate"
    config.augment.erase_probability = 0.5
    config.augment.fill = "mirror_grey"
    config.train.epochs = 30
    config.train.batch_size = 256
    config.train.accumulate = 8  # BatchNorm's batch, and what fits in a CPU's cache.
    config.train.label_smoothing = 0.1
    config.optimizer.name = "muon"
    config.optimizer.muon_learning_rate = 0.015
    config.optimizer.learning_rate = 3e-3
    config.optimizer.weight_decay = 0.1
    config.optimizer.schedule = "linear"
    return config
