"""A masked autoencoder: a plain ViT learns to reconstruct the patches that it is not shown.

python main.py --config=mae --workdir=/tmp/mae
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("mini_vit_tuned", {"task": "mae"})
    config.data.score_test = False  # Holds out the `val` that few_labels_tune is scored on.
    config.model.pool = "mean"  # Nothing here teaches the class token.
    config.model.whiten = False
    config.augment.erase_probability = 0.0
    config.train.label_smoothing = 0.0
    config.train.epochs = 36
    config.train.batch_size = 256
    config.train.eval_every_epochs = 6
    return config
