"""A tiny encoder-decoder on a generated corpus: offline, and done in about a minute.

python main.py --config=translate_toy --workdir=/tmp/toy
python main.py translate /tmp/toy "the red cat sees a dog"
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config("translation")
    config.data.source = "toy"
    config.data.vocab_size = 200  # Enough for every word to be one piece.

    config.model.width = 64
    config.model.depth = 2
    config.model.num_heads = 4
    config.model.mlp_ratio = 2.0
    config.model.residual_dropout = 0.0

    config.train.epochs = 6
    config.train.batch_size = 64
    config.train.log_every = 10
    config.train.eval_every_epochs = 2
    config.optimizer.learning_rate = 3e-3
    config.optimizer.beta2 = 0.98
    return config
