"""Trains on a few labels, and on the model's own pseudo-labels for the other images.

python main.py --config=semi_supervised --workdir=/tmp/semi_supervised

By default, the run keeps 4,000 of CIFAR-10's labels, and hides the others. With `train.ema_decay`,
the moving average of the weights makes the pseudo-labels.
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("few_labels", {"task": "semi_supervised"})
    config.train.epochs = 25  # Of all the images, labelled or not.
    config.train.eval_every_epochs = 2
    config.train.ema_decay = 0.99  # The moving average makes the pseudo-labels.
    config.loss.threshold = 0.7  # A short run cannot wait for more confident pseudo-labels.
    config.loss.weight = 2.0
    return config
