"""An encoder-decoder Transformer for a folder of parallel text, German to English by default.

python main.py --config=translate --config.data.source=FOLDER --workdir=/tmp/translate
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config("translation")
    config.data.source = "multi30k"  # docs/guides/translate.md says where to get it.
    config.data.source_language = "de"
    config.data.target_language = "en"
    config.data.vocab_size = 6000

    # Sized for some 30,000 pairs, which a larger model learns by heart.
    config.model.width = 128
    config.model.depth = 3
    config.model.num_heads = 4
    config.model.mlp_ratio = 2.0
    config.model.residual_dropout = 0.1

    config.train.epochs = 13
    config.train.batch_size = 128
    config.train.label_smoothing = 0.1
    config.train.eval_every_epochs = 5
    config.optimizer.name = "muon"
    config.optimizer.muon_learning_rate = 0.01
    config.optimizer.learning_rate = 5e-3
    config.optimizer.warmup_epochs = 0.5
    config.optimizer.beta2 = 0.98
    config.optimizer.schedule = "linear"
    return config
