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
    # The model's input size: one side, or rows x columns. Empty: that of `init_from`, or 32.
    "data.image_size": image_size(),
    # Image heights to train at, each for an equal part of the run. Empty: `data.image_size`.
    "train.image_sizes": counts(1, MAX_SIDE, 1000),
    # Images drawn for each place in a batch. The one whose last loss was highest is trained on.
    "train.candidates": between(1, 16, 1),
    # How an image gets the model's shape: `crop` keeps the middle, `pad` adds bars, and `squash`
    # stretches. `auto`: as `init_from` does, or `crop`.
    "data.resize": one_of("auto", "crop", "pad", "squash"),
    # The central fraction of each side that evaluation keeps. 0: that of `init_from`, or 1.
    "data.crop_fraction": Key(0.0, lambda x: x == 0 or 0.1 <= x <= 1, "0, or from 0.1 to 1"),
    # The filter that resizes images. `auto`: that of `init_from`, or `bicubic`.
    "data.interpolation": one_of("auto", "bicubic", "bilinear"),
    # How pixels are scaled. `auto`: as `init_from` does, or standardised. `range`: from -1 to 1.
    "data.normalize": one_of("auto", "range"),
    "data.archive": Key(""),  # A file or URL to take a `tfds:` dataset from, in place of its host.
    "data.skip_unreadable": Key(False),  # Leave out unreadable images, instead of stopping.
    "data.balance_classes": Key(False),  # Count rare classes as much as common ones in training.
    # Decode images as they are needed, and not all at the start. `auto`: past 1 GiB of pixels.
    "runtime.stream": one_of("auto", "always", "never"),
    "model.name": or_own("vit", "resnet"),  # The architecture: a ViT, a CNN or your module.
    "model.block": or_own("standard"),  # The class of each encoder block.
    "model.attention": or_own("standard"),  # The class of each attention layer.
    "model.norm": or_own("standard"),  # The class of every norm outside the stem.
    "model.mlp": or_own("standard", "swiglu"),  # The class of each MLP. SwiGLU is a gated MLP.
    # The positional encoding: a learned table, fixed sinusoids, a relative bias, or rotary.
    "model.positions": one_of("learned", "sincos", "relative", "rope", "none", "sincos+relative"),
    "model.sincos_base": at_least(0, 0.0),  # The base of `sincos`. 0: the grid's longer side.
    "model.registers": between(0, 1024, 0),  # Extra learned tokens, which serve as scratch space.
    "model.qk_norm": Key(False),  # Normalise the queries and keys in attention.
    # Attention stays within windows of this many patches on a side. 0: no windows.
    "model.window": between(0, MAX_SIDE, 0),
    "model.global_every": between(1, MAX_DEPTH, 3),  # With windows, every Nth block is global.
    "model.patch_dropout": fraction(0.0),  # The fraction of patches that training leaves out.
    "model.patch_overlap": between(0, 64, 0),  # Pixels that each patch reaches past its edges.
    "model.patch_pool": between(1, 1024, 1),  # Embed a patch in N x N parts, and keep the maximum.
    # A standard patch size, width, depth and number of heads: Mini-ViT, Tiny, Small, Base or Large.
    "model.size": one_of("mini", "Ti", "S", "B", "L"),
    "model.patch_size": between(0, 1024, 0),  # A patch's side in pixels. 0: as in `model.size`.
    "model.width": between(0, MAX_WIDTH, 0),  # The size of each token. 0: as in `model.size`.
    "model.depth": between(0, MAX_DEPTH, 0),  # The number of blocks. 0: as in `model.size`.
    "model.num_heads": between(0, 1024, 0),  # Attention heads in a block. 0: as in `model.size`.
    # The MLP's hidden size, as a multiple of the width.
    "model.mlp_ratio": Key(4.0, lambda ratio: 0 < ratio <= 64, "more than 0, up to 64"),
    "model.activation": one_of("gelu", "gelu_tanh", "relu"),  # The MLP's non-linearity.
    "model.head": one_of("linear", "mlp"),  # The classifier. `mlp` has one hidden tanh layer.
    # What the head reads: the class token, the mean of the patches, both, or the result of a
    # learned query. `auto`: as `init_from` has it, or `cls`.
    "model.pool": one_of("auto", "cls", "mean", "cls+mean", "attention"),
    "model.dropout": fraction(0.0),  # The dropout rate on the attention weights and in the MLP.
    # The stochastic depth rate of the last block. The rate grows from 0 in the first block.
    "model.drop_path": fraction(0.0),
    "model.whiten": Key(False),  # Decorrelate each patch's pixels before embedding it.
    "model.skip_unread": Key(True),  # Save time by computing only the tokens that the head reads.
    # The channels of each convolutional stage before the patches. Empty: no stem.
    "stem.channels": counts(1, MAX_WIDTH, 12),
    "stem.residual_layers": counts(0, 64, 12),  # Each stage's extra layers. Empty: none.
    "stem.norm": one_of("batch", "group"),  # The norm after each of the stem's convolutions.
    "stem.whiten_stride": one_of(0, 1, 2),  # The stride of a first, whitening layer. 0: none.
    "init.blocks": one_of("random", "xavier"),  # The initialiser of the blocks' matrices.
    "init.head": one_of("random", "zero"),  # The initialiser of the head.
    "init.positions": one_of("random", "sincos"),  # The initial values of the learned positions.
    # With `mimetic`, attention starts as it looks in trained ViTs (Trockman and Kolter 2023).
    "init.attention": one_of("random", "mimetic"),
    "init.branches": one_of("random", "zero"),  # With `zero`, each block starts as the identity.
    # With `identity`, the stem's filters start by copying their input.
    "init.convolutions": one_of("random", "identity"),
    "augment.crop_padding": at_least(0, 4),  # The random crop shifts by up to this many pixels.
    # The random resized crop enlarges a part with at least this fraction of the area. 1: off.
    "augment.crop_area": between(0.01, 1, 1.0),
    # Whether the random resized crop draws its area or its side uniformly.
    "augment.crop_uniform": one_of("area", "side"),
    # How images are mirrored: at `random`, or in `alternate` epochs. `dihedral` also rotates, for
    # images with no "up". With `auto`, fine-tuning finds out which flips keep the labels true.
    "augment.flip": one_of("random", "alternate", "dihedral", "none", "auto"),
    # The strength of random changes to brightness, contrast, saturation and hue.
    "augment.colour_jitter": between(0, 1, 0.0),
    "augment.greyscale": between(0, 1, 0.0),  # The probability that an image loses its colours.
    "augment.randaugment_ops": between(0, 64, 0),  # RandAugment's operations per image. 0: off.
    # Whose RandAugment operations and ranges to use: DeiT's, or the original paper's.
    "augment.randaugment_kind": one_of("deit", "original"),
    "augment.randaugment_magnitude": between(0, 10, 9.0),  # RandAugment's strength.
    "augment.erase_probability": between(0, 1, 0.0),  # The probability of erasing a random box.
    # What crops pad with, and what erasing leaves. Whitening would magnify black edges and noise.
    "augment.fill": one_of("black_noise", "mirror_grey"),
    "augment.mixup_alpha": at_least(0, 0.0),  # The alpha of Mixup, which blends two images. 0: off.
    "augment.cutmix_alpha": at_least(0, 0.0),  # The alpha of CutMix, which pastes a box. 0: off.
    "augment.function": or_own(""),  # Your own change to each image, after ours and before Mixup.
    "augment.repeats": at_least(1, 1),  # Copies of each image in a batch, augmented separately.
}
