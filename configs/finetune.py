"""Your own images, in ten minutes: DINOv2-S is fine-tuned, and kept if it beats `classify`.

python main.py --config=finetune --config.data.source=FOLDER --workdir=/tmp/finetune
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.init_from = "hf:facebook/dinov2-small"
    config.data.source = "tfds:cifar10"

    # The probe to beat is that of `classify`.
    config.transfer.features = "auto"
    config.transfer.precision = "auto"
    config.transfer.probe_size = 196
    config.transfer.resize = "squash"

    # Smaller images and fewer blocks buy more steps. LoRA spares most of the gradients.
    config.transfer.image_size = 112
    config.transfer.choose_blocks = True
    config.transfer.lora_rank = 8

    config.augment.flip = "auto"
    config.augment.crop_padding = 8
    config.augment.fill = "mirror_grey"
    config.train.precision = "auto"
    config.train.epochs = 14
    config.train.batch_size = 16
    config.train.label_smoothing = 0.1
    config.train.log_every = 10
    config.train.eval_every_epochs = 0
    config.train.checkpoint_every = 200
    config.optimizer.learning_rate = 5e-4  # It is doubled if only the first blocks train.
    config.optimizer.weight_decay = 0.0
    # Adam's first steps move every weight by the learning rate. On a small folder, which gives
    # only a few steps, that would wreck the pretrained features.
    config.optimizer.min_warmup_steps = 30
    config.optimizer.clip_norm = 1.0
    return config
