"""LoRA for satellite tiles, and other images that have no "up" and are unlike photographs.

python main.py --config=lora_satellite --config.data.source=FOLDER --workdir=/tmp/tiles
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("lora")
    # On such images, the first half of DINOv2-S gives a probe as good features as the whole does.
    # Without the second half, the same time buys twice the epochs.
    config.model.depth = 6
    config.transfer.drop = "block_[6-9],block_1[01]"
    config.model.drop_path = 0.1
    config.transfer.resize = "crop"

    config.augment.flip = "dihedral"
    config.augment.crop_padding = 12
    config.train.epochs = 16
    config.optimizer.learning_rate = 1e-3
    config.optimizer.weight_decay = 0.05
    config.optimizer.warmup_epochs = 0.3
    return config
