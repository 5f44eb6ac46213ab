"""Mini-ViT on CIFAR-10 for 20 epochs. This is the reference recipe, which others are set beside.

python main.py --config=configs/mini_vit.py --workdir=/tmp/vit
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "tfds:cifar10"
    config.data.image_size = 32

    # The reference recipe fixes these.
    config.model.size = "mini"  # 4x4 patches, 4 blocks of width 128 with 4 heads.
    config.train.epochs = 20
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 3e-4
    config.optimizer.schedule = "cosine"
    config.augment.crop_padding = 4  # Each image is shifted at random, by up to 4 pixels.
    config.augment.flip = "random"

    # That recipe leaves these open. docs/results/recipes.md says how they were chosen.
    config.train.batch_size = 128
    config.optimizer.weight_decay = 0.05
    config.optimizer.warmup_epochs = 1.0
    config.init.positions = "sincos"  # The learned positions start as sines and cosines.
    config.init.attention = "mimetic"  # Attention starts as it looks in trained ViTs.
    return config
