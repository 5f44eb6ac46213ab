"""The config keys of a run on images: how they are read and augmented, and the model."""

from vit_jax.config.keys import (
    MAX_DEPTH,
    MAX_SIDE,
    MAX_WIDTH,
    Key,
    at_least,
    between,
    counts,
    fraction,
    image_size,
    one_of,
    or_own,
)

KEYS = {
    # One side, or rows x columns. None: init_from's, or 32.
    "data.image_size": image_size(),
    # Train at these heights, each for an equal part of the run: 24,32,32. None: data.image_size.
    "train.image_sizes": counts(1, MAX_SIDE, 1000),
    # Images for each row of a batch. The one whose last loss was highest is trained on.
    "train.candidates": between(1, 16, 1),
    "data.resize": one_of("auto", "crop", "pad", "squash"),  # auto: as init_from does, or crop.
    # Evaluation scales an image to the size over this, and keeps the middle. 0: init_from's, or 1.
    "data.crop_fraction": Key(0.0, lambda x: x == 0 or 0.1 <= x <= 1, "0, or from 0.1 to 1"),
    "data.interpolation": one_of("auto", "bicubic", "bilinear"),  # auto: init_from's, or bicubic.
    # auto: as init_from does, or by the data's mean and deviation. range: from -1 to 1.
    "data.normalize": one_of("auto", "range"),
    "data.archive": Key(""),  # For `tfds:`, a file or URL to take in place of the dataset's host.
    "data.skip_unreadable": Key(False),
    "data.balance_classes": Key(False),  # Draw each class equally often.
    "runtime.stream": one_of("auto", "always", "never"),  # auto: past 1 GiB of pixels.
    "model.name": or_own("vit", "resnet"),  # The fields of your own classes become `model.*` keys.
    "model.block": or_own("standard"),
    "model.attention": or_own("standard"),
    "model.norm": or_own("standard"),
    "model.mlp": or_own("standard", "swiglu"),
    # The positional encoding.
    "model.positions": one_of("learned", "sincos", "relative", "rope", "none", "sincos+relative"),
    "model.sincos_base": at_least(0, 0.0),  # Of "sincos". 0: the grid's longer side.
    "model.registers": between(0, 1024, 0),
    "model.qk_norm": Key(False),
    # The side of attention's windows, in patches. 0: no windows.
    "model.window": between(0, MAX_SIDE, 0),
    "model.global_every": between(1, MAX_DEPTH, 3),  # With windows, every Nth block has none.
    "model.patch_dropout": fraction(0.0),  # The fraction of patches that training leaves out.
    "model.patch_overlap": between(0, 64, 0),  # How far each patch reaches past its edges.
    # A patch is embedded in so many parts on a side, and its token is their maximum.
    "model.patch_pool": between(1, 1024, 1),
    "model.size": one_of("mini", "Ti", "S", "B", "L"),
    "model.patch_size": between(0, 1024, 0),  # For these four, 0 takes the value of `model.size`.
    "model.width": between(0, MAX_WIDTH, 0),
    "model.depth": between(0, MAX_DEPTH, 0),
    "model.num_heads": between(0, 1024, 0),
    "model.mlp_ratio": Key(4.0, lambda ratio: 0 < ratio <= 64, "more than 0, up to 64"),
    "model.activation": one_of("gelu", "gelu_tanh", "relu"),
    "model.head": one_of("linear", "mlp"),
    # What the head reads. auto: as init_from has it, or cls.
    "model.pool": one_of("auto", "cls", "mean", "cls+mean", "attention"),
    "model.dropout": fraction(0.0),
    "model.drop_path": fraction(0.0),
    "model.whiten": Key(False),  # A ViT's patches. For a stem, see `stem.whiten_stride`.
    "model.skip_unread": Key(True),  # Compute only what is read (`runtime/kernels/unread.py`).
    "stem.channels": counts(1, MAX_WIDTH, 12),  # For each convolutional stage. None: no stem.
    "stem.residual_layers": counts(0, 64, 12),  # After each stage's first layer. None: 0 for each.
    "stem.norm": one_of("batch", "group"),
    "stem.whiten_stride": one_of(0, 1, 2),
    "init.blocks": one_of("random", "xavier"),
    "init.head": one_of("random", "zero"),
    "init.positions": one_of("random", "sincos"),
    "init.attention": one_of("random", "mimetic"),
    "init.branches": one_of("random", "zero"),
    "init.convolutions": one_of("random", "identity"),
    "augment.crop_padding": at_least(0, 4),  # The random crop shifts by up to this many pixels.
    # Below 1, a random part with at least this fraction of the area is enlarged to the whole size.
    "augment.crop_area": between(0.01, 1, 1.0),
    "augment.crop_uniform": one_of("area", "side"),  # Which of its sizes is drawn uniformly.
    # alternate: every other epoch. dihedral: also upside down and turned, for images with no "up".
    # auto: fine-tuning finds out which of these the data allows.
    "augment.flip": one_of("random", "alternate", "dihedral", "none", "auto"),
    "augment.colour_jitter": between(0, 1, 0.0),  # Of brightness, contrast, saturation and hue.
    "augment.greyscale": between(0, 1, 0.0),  # The probability that an image loses its colours.
    "augment.randaugment_ops": between(0, 64, 0),  # Operations drawn for each image.
    "augment.randaugment_kind": one_of("deit", "original"),  # Whose operations and ranges.
    "augment.randaugment_magnitude": between(0, 10, 9.0),
    "augment.erase_probability": between(0, 1, 0.0),
    # What crops pad with, and what erasing leaves. Whitening would magnify black edges and noise.
    "augment.fill": one_of("black_noise", "mirror_grey"),
    "augment.mixup_alpha": at_least(0, 0.0),  # 0: off. With CutMix too, each pair gets one.
    "augment.cutmix_alpha": at_least(0, 0.0),
    "augment.function": or_own(""),  # Your own change to each image, after those above.
    "augment.repeats": at_least(1, 1),  # Copies of each image in a batch, augmented apart.
}
