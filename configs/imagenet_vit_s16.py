"""ViT-S/16 on ImageNet, by big_vision's recipe (Beyer, Zhai and Kolesnikov 2022, arXiv:2205.01580).

python main.py --config=imagenet_vit_s16 --config.data.source=IMAGENET --workdir=/tmp/s16

IMAGENET is a folder of parquet files, of WebDataset tars, or of class folders, with a train and a
validation split. A hundredth of the first is held out as `val`, and the second is scored as `test`.
`docs/reference/hardware.md` lists where this departs from big_vision's code.
"""

from ml_collections import ConfigDict

from vit_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()

    config.data.image_size = 224
    config.data.crop_fraction = 224 / 256
    config.data.interpolation = "bilinear"
    config.data.normalize = "range"
    config.data.val_fraction = 0.01

    config.model.size = "S"
    config.model.activation = "gelu_tanh"
    config.model.positions = "sincos"
    config.model.sincos_base = 10_000
    config.model.pool = "mean"
    config.model.head = "mlp"
    config.init.blocks = "xavier"
    config.init.head = "zero"

    config.augment.crop_padding = 0
    config.augment.crop_area = 0.05
    config.augment.crop_uniform = "side"
    config.augment.randaugment_kind = "original"
    config.augment.randaugment_ops = 2
    config.augment.randaugment_magnitude = 10
    config.augment.mixup_alpha = 0.2

    config.optimizer.learning_rate = 1e-3
    config.optimizer.weight_decay = 0.1  # big_vision's 1e-4, divided by the learning rate.
    config.optimizer.warmup_steps = 10_000
    config.optimizer.momentum_dtype = "bfloat16"
    config.optimizer.clip_norm = 1.0

    config.train.epochs = 90
    config.train.batch_size = 1024
    config.train.precision = "bfloat16"
    config.train.checkpoint_every = 1000
    config.train.eval_every_epochs = 2
    return config
