"""SimCLR: a small hybrid learns to match two augmented views of each image.

python main.py --config=simclr --workdir=/tmp/simclr
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("few_labels", {"task": "simclr", "data.labelled": 0})
    config.augment.crop_padding = 0
    config.augment.crop_area = 0.25
    config.augment.flip = "random"
    config.augment.colour_jitter = 0.4
    config.augment.greyscale = 0.2
    config.augment.randaugment_ops = 0
    config.augment.erase_probability = 0.0
    config.train.label_smoothing = 0.0
    config.loss.temperature = 0.3
    config.train.epochs = 12
    config.train.eval_every_epochs = 3
    return config
