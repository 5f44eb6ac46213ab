"""The baseline for mae: the same plain ViT, on 4,000 labels and nothing else.

python main.py --config=few_labels_vit --workdir=/tmp/few_labels_vit
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("few_labels_tune")
    config.model.pool = "mean"
    config.model.whiten = True  # Whitening and these learning rates are mini_vit_tuned's.
    config.optimizer.muon_learning_rate = 0.01
    config.optimizer.learning_rate = 3e-3
    config.train.epochs = 240  # The compute of mae and few_labels_tune together.
    config.train.eval_every_epochs = 40
    return config
