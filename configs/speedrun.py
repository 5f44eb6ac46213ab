"""Our most accurate ViT on the compute of mini_vit. It has no convolutional stem.

python main.py --config=speedrun --workdir=/tmp/speedrun
"""

from ml_collections import ConfigDict

from vit_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("modern_vit")
    config.model.patch_pool = 2
    config.model.num_heads = 6
    config.model.pool = "mean"
    with config.unlocked():
        del config.train.epochs  # The budget sets the length.
    config.train.tflop = 335  # About 43 epochs.
    config.train.image_sizes = (24, 28, 32)
    config.train.candidates = 2
    config.train.batch_size = 256
    config.optimizer.muon_learning_rate = 0.02
    config.optimizer.learning_rate = 6e-3
    config.optimizer.learning_rate_scales = "table=10"  # The relative position bias.
    # With shifts and erasing alone, this model learns its training images by heart.
    config.augment.randaugment_ops = 2
    config.augment.randaugment_magnitude = 6.0
    config.augment.crop_padding = 2
    return config
