"""Your own images, by LoRA in every block of DINOv2-S. It takes longer than `finetune`.

python main.py --config=lora --config.data.source=FOLDER --workdir=/tmp/lora
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("finetune")
    config.transfer.choose_blocks = False
    config.train.epochs = 9  # Each epoch costs up to twice as much.
    return config
