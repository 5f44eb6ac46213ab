"""DeiT's whole recipe, for an accelerator: 300 epochs of strong augmentation.

python main.py --config=deit --workdir=/tmp/deit --config.teacher=/tmp/resnet
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "tfds:cifar10"
    config.data.image_size = 32

    # The size of CCT-7/3x1 (Hassani et al. 2021): one convolution, then 256 tokens.
    config.stem.channels = (256,)
    config.model.patch_size = 1
    config.model.width = 256
    config.model.depth = 7
    config.model.mlp_ratio = 2.0
    config.model.drop_path = 0.1
    config.model.distill_token = True  # Turn it off to train with no teacher.
    config.init.positions = "sincos"
    config.init.attention = "mimetic"

    # Table 9 of Touvron et al. 2021.
    config.augment.randaugment_ops = 2
    config.augment.randaugment_magnitude = 9.0
    config.augment.mixup_alpha = 0.8
    config.augment.cutmix_alpha = 1.0
    config.augment.erase_probability = 0.25
    config.augment.repeats = 3
    config.train.label_smoothing = 0.1
    config.train.epochs = 300
    config.optimizer.warmup_epochs = 5.0
    config.optimizer.weight_decay = 0.05

    config.train.batch_size = 256
    config.train.precision = "bfloat16"
    config.train.ema_decay = 0.9995
    config.train.eval_every_epochs = 10
    config.train.log_every = 200
    config.train.checkpoint_every = 5000
    config.optimizer.learning_rate = 1e-3
    config.optimizer.clip_norm = 1.0
    return config
