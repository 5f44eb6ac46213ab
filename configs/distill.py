"""Mini-ViT with DeiT's distillation token, taught by a CNN.

python main.py --config=distill --workdir=/tmp/distill --config.teacher=/tmp/resnet
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("mini_vit_tuned")
    config.model.distill_token = True
    config.distill.kind = "hard"
    config.train.epochs = 5
    return config
