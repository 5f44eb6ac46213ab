"""Checks that the keys for cropping and augmenting images fit the rest of a config."""

from collections.abc import Iterator

from ml_collections import ConfigDict


def image_problems(config: ConfigDict) -> Iterator[str]:
    augment = config.augment
    batch_size = config.train.batch_size
    if augment.repeats > batch_size:
        yield f"augment.repeats={augment.repeats} must be at most train.batch_size={batch_size}."
    if (augment.mixup_alpha or augment.cutmix_alpha) and batch_size < 2 * augment.repeats:
        yield (
            "augment.mixup_alpha and augment.cutmix_alpha need two different images in a batch. "
            f"Raise train.batch_size to {2 * augment.repeats} or more."
        )
    if augment.flip == "auto" and not config.init_from:
        yield "augment.flip=auto is for fine-tuning. Set it to random, dihedral or none."
    if config.data.resize == "pad" and 0 < config.data.crop_fraction < 1:
        yield (
            "data.resize=pad keeps the whole image, and data.crop_fraction crops it. Leave out one "
            "of them."
        )
