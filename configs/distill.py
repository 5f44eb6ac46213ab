"""Knowledge distillation: Mini-ViT with DeiT's token, taught by a CNN for one epoch.

python main.py --config=distill --workdir=/tmp/distill --config.teacher=/tmp/sprint

For more epochs, take a teacher that stays ahead of the student, such as `resnet`.
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("mini_vit_tuned")
    config.model.distill_token = True
    config.distill.kind = "soft"
    config.distill.temperature = 2.0
    config.distill.weight = 0.8
    config.train.epochs = 1
    return config
