"""Improves a segmenter from `segmentation`, by training the backbone's last blocks too.

python main.py --config=segmentation_finetune --config.data.source=FOLDER --workdir=/tmp/tuned

Add `--config.init_from=/tmp/segmenter`, the workdir of that run. This recipe's learning rate is too
low to train a new head.
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("segmentation")
    config.transfer.method = "finetune"
    config.transfer.freeze_blocks = 6
    config.transfer.layer_decay = 0.85

    config.augment.crop_area = 0.6
    config.augment.flip = "random"
    config.augment.colour_jitter = 0.2
    config.train.steps = 450
    config.train.batch_size = 2
    config.train.log_every = 10
    config.train.checkpoint_every = 100
    config.optimizer.learning_rate = 6e-5
    config.optimizer.warmup_steps = 30
    config.optimizer.clip_norm = 1.0
    return config
