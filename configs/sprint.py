"""A small hybrid that aims at mini_vit's accuracy in about a minute, for trying ideas quickly.

python main.py --config=sprint --workdir=/tmp/sprint
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "tfds:cifar10"
    config.data.image_size = 32

    config.stem.whiten_stride = 2  # 32x32 -> 16x16,
    config.stem.channels = (32, 64)  # -> 8x8 -> 4x4: 16 tokens.
    config.stem.norm = "batch"
    config.model.patch_size = 1
    config.model.width = 64
    config.model.depth = 2
    config.model.num_heads = 2
    config.model.mlp_ratio = 2.0
    config.model.pool = "mean"
    config.init.convolutions = "identity"
    config.init.positions = "sincos"
    config.init.branches = "zero"

    config.augment.crop_padding = 0  # Nothing overfits in two epochs.
    config.augment.flip = "alternate"
    config.train.epochs = 2
    config.train.batch_size = 128
    config.train.accumulate = 2  # BatchNorm's batch, and what fits in a CPU's cache.
    config.train.eval_every_epochs = 0
    config.train.checkpoint_every = 10_000
    config.optimizer.name = "muon"
    config.optimizer.muon_learning_rate = 0.03
    config.optimizer.learning_rate = 0.015
    config.optimizer.warmup_epochs = 0.1
    config.optimizer.schedule = "linear"
    config.runtime.tensorboard = False  # Importing TensorFlow would take a tenth of the time.
    return config
