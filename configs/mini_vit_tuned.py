"""Mini-ViT's own architecture and 20 epochs, with a better training recipe.

python main.py --config=mini_vit_tuned --workdir=/tmp/mini_vit_tuned
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("mini_vit")
    config.model.whiten = True
    config.augment.crop_padding = 3
    config.augment.erase_probability = 0.25
    config.augment.fill = "mirror_grey"
    config.augment.flip = "alternate"
    config.train.label_smoothing = 0.1
    config.optimizer.name = "muon"
    config.optimizer.muon_learning_rate = 0.01
    config.optimizer.learning_rate = 3e-3
    config.optimizer.weight_decay = 0.1
    config.optimizer.schedule = "linear"
    return config
