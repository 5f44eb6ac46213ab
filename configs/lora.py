"""Your own images, by LoRA: DINOv2-S stays frozen, and every block learns a low-rank update.

python main.py --config=lora --config.data.source=FOLDER --workdir=/tmp/lora
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("finetune")
    config.transfer.lora_rank = 8
    config.transfer.freeze_blocks = 0
    config.transfer.layer_decay = 1.0
    config.train.label_smoothing = 0.0
    config.train.epochs = 6
    config.optimizer.learning_rate = 5e-4
    return config
