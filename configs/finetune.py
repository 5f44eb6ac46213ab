"""Your own images, thoroughly: DINOv2-S with a new head and its last blocks trained.

python main.py --config=finetune --config.data.source=FOLDER --workdir=/tmp/finetune
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.init_from = "hf:facebook/dinov2-small"
    config.transfer.freeze_blocks = 9  # Of 12. Frozen blocks need no backward pass.
    config.transfer.layer_decay = 0.2  # The last block gets 0.2 of the head's learning rate.
    config.data.source = "tfds:cifar10"
    config.transfer.image_size = 196  # A start that was trained here keeps its own size.
    config.transfer.resize = "crop"

    config.augment.crop_padding = 12
    config.train.epochs = 3
    config.train.batch_size = 32
    config.train.label_smoothing = 0.1
    config.train.log_every = 10
    config.train.checkpoint_every = 100
    config.optimizer.learning_rate = 1e-3
    config.optimizer.warmup_epochs = 0.3
    # Adam's first steps move every weight by the learning rate. On a small folder, which gives
    # only a few steps, that would wreck the pretrained features.
    config.optimizer.min_warmup_steps = 30
    config.optimizer.clip_norm = 1.0
    return config
