"""The reference: Mini-ViT on CIFAR-10 for 20 epochs.

python main.py --config=configs/mini_vit.py --workdir=/tmp/vit
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "tfds:cifar10"
    config.data.image_size = 32

    # What the reference fixes.
    config.model.size = "mini"  # 4x4 patches, 4 blocks of width 128 with 4 heads.
    config.train.epochs = 20
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 3e-4
    config.optimizer.schedule = "cosine"
    config.augment.crop_padding = 4
    config.augment.flip = "random"

    # What it leaves open, chosen on held-out training images (docs/results.md).
    config.train.batch_size = 128
    config.optimizer.weight_decay = 0.05
    config.optimizer.warmup_epochs = 1.0
    config.init.positions = "sincos"
    config.init.attention = "mimetic"
    return config
