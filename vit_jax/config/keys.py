"""Every config key, with its default and the values that it accepts."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

from ml_collections import ConfigDict

from vit_jax.config.patterns import are_factors
from vit_jax.messages import InputError
from vit_jax.own_code import is_reference

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Key:
    default: Any  # Its type is the key's type.
    accepts: Callable[[Any], bool] = lambda _: True
    expected: str = ""
    kind: type | None = None  # For a key whose default does not show its type.


def at_least(low: float, default: float) -> Key:
    return Key(default, lambda value: low <= value < math.inf, f"{low} or more")


def positive(default: float) -> Key:
    return Key(default, lambda value: 0 < value < math.inf, "more than 0")


def fraction(default: float) -> Key:
    return Key(default, lambda value: 0 <= value < 1, "at least 0 and less than 1")


def between(low: float, high: float, default: float) -> Key:
    return Key(default, lambda value: low <= value <= high, f"from {low} to {high}")


def one_of(*choices: Any) -> Key:
    """A key that takes one of these choices. The first is the default."""
    return Key(choices[0], choices.__contains__, "one of " + ", ".join(map(str, choices)))


def or_own(*choices: str) -> Key:
    """A key that takes one of these choices, or something from the user's own file."""
    expected = f"one of {', '.join(choices)}, or FILE.py:Name" if any(choices) else "FILE.py:name"
    return Key(choices[0], lambda value: value in choices or is_reference(value), expected)


def counts(low: int, high: int, most: int) -> Key:
    def accepts(values: tuple[int, ...]) -> bool:
        return len(values) <= most and all(low <= n <= high for n in values)

    return Key((), accepts, f"up to {most} numbers from {low} to {high}, as 2,4")


def _is_size(sides: tuple[int, ...]) -> bool:
    return len(sides) in (0, 2) and all(0 < side <= MAX_SIDE for side in sides)


def _is_optimizer(name: str) -> bool:
    return name.isidentifier() or name.startswith("optax:") or is_reference(name)


MAX_DEPTH, MAX_WIDTH, MAX_SIDE = 512, 2**15, 4096  # ViT-22B has 48 blocks of width 6,144.
PRECISIONS = ("float32", "bfloat16", "int8")  # In which a trained model can be run.

COMMON = {
    "seed": between(0, 2**32 - 1, 0),  # Initial weights, example order, augmentation, dropout.
    "data.source": Key(""),
    "data.val_fraction": fraction(0.0),  # The fraction of the training split to hold out as `val`.
    "data.train_limit": at_least(0, 0),  # Use a sample of this many examples. 0: all.
    "data.eval_limit": at_least(0, 0),
    "data.split_seed": between(0, 2**32 - 1, 0),  # Picks those three, whatever `seed` is.
    # Turn it off while tuning, so that only `val` is seen. With no `val`, a tenth is held out.
    "data.score_test": Key(True),
    # Score examples even if they are in `train` too, or init_from or the teacher trained on them.
    "data.score_seen": Key(False),
    "train.epochs": at_least(1, 20),
    "train.steps": at_least(0, 0),  # Above 0, the run's length, in place of the epochs.
    "train.tflop": at_least(0, 0.0),  # Above 0, as many steps as fit in so much compute.
    "train.batch_size": at_least(1, 128),  # Examples for each update, over all devices and hosts.
    "train.accumulate": between(1, 2**16, 1),  # Micro-batches for each update, to save memory.
    "train.precision": one_of("float32", "bfloat16"),  # Of the activations. Weights stay float32.
    "train.label_smoothing": fraction(0.0),
    "train.ema_decay": fraction(0.0),  # Above 0, the model is a moving average of the weights.
    "train.log_every": at_least(1, 50),  # Steps.
    "train.checkpoint_every": at_least(1, 500),  # Steps.
    "train.keep_every": at_least(0, 0),  # Steps. Each such step's model stays, as kept/STEP.
    "train.eval_every_epochs": at_least(0, 1),  # The last step is always evaluated.
    "train.keep_best": Key(False),  # The MODEL is the best one by `val`, and not the last one.
    "train.patience": at_least(0, 0),  # Stop after N evaluations with no better `val`. 0: never.
    "optimizer.name": Key("adamw", _is_optimizer, "adamw, muon, sgd, optax:NAME or FILE.py:name"),
    "optimizer.learning_rate": positive(3e-4),  # With Muon, of what Muon leaves to AdamW.
    # Multiples of the learning rate, by patterns of parameter names (`patterns.py`). 0 freezes.
    "optimizer.learning_rate_scales": Key("", are_factors, "a list such as head=10,block_*=0.1"),
    "optimizer.muon_learning_rate": positive(0.02),
    "optimizer.momentum": fraction(0.9),  # Also Adam's first beta.
    "optimizer.momentum_dtype": one_of("float32", "bfloat16"),  # In which it is kept.
    "optimizer.beta2": fraction(0.999),
    "optimizer.weight_decay": at_least(0, 0.05),  # Decoupled, and on weight matrices only.
    "optimizer.warmup_epochs": at_least(0, 1.0),  # Shrinks to a fifth of the run if it is longer.
    "optimizer.warmup_steps": at_least(0, 0),  # Above 0, it takes the place of those epochs.
    # The warm-up is never steeper than over this many steps, so a shorter run never peaks.
    "optimizer.min_warmup_steps": at_least(0, 0),
    "optimizer.schedule": or_own("cosine", "linear", "constant"),  # After the warm-up.
    "optimizer.clip_norm": at_least(0, 0.0),  # The gradient's largest global norm. 0: no limit.
    # How a run is executed. These may change when it resumes: they alter only the rounding, and
    # which masks dropout draws.
    "runtime.devices": between(0, 256, 0),  # On this host. 0: all, or one for each CPU core.
    "runtime.micro_batch": at_least(0, 0),  # Examples at a time on one device. 0: choose.
    "runtime.fast_layers": Key(True),  # Faster kernels for the same layers, for a CPU or a GPU.
    "runtime.remat": Key(False),  # Recompute each block in the backward pass, to save memory.
    "runtime.shard_parameters": Key(False),  # Each device holds a slice of the training state.
    "runtime.tensorboard": Key(True),  # Costs the import of TensorFlow.
    "runtime.writer": or_own(""),  # From the workdir to a clu MetricWriter, for another tracker.
    "runtime.coordinator": Key(""),  # For many hosts: "auto", or the first one's HOST:PORT.
    # The address on which the first host listens. None: the coordinator's, and no other.
    "runtime.listen_on": Key(""),
    "runtime.num_processes": between(0, 2**16, 0),  # With a HOST:PORT, the number of processes,
    "runtime.process_id": at_least(0, 0),  # and which of them this is.
}

CLASSIFICATION = {
    # A MODEL to start from. It sets the normalisation, and each `model` key that is at its default.
    "init_from": Key(""),
    "transfer.method": one_of("finetune", "linear_probe"),
    "transfer.precision": one_of(*PRECISIONS),  # Of a probe's features.
    # Fine-tuning fits the head first, as a probe, and keeps that unless it beats it on `val`.
    "transfer.from_probe": Key(True),
    "transfer.new_head": Key(False),  # Replace its head even if it has the data's classes.
    "transfer.layer_decay": between(0, 1, 1.0),  # Each block's learning rate over the next one's.
    "transfer.freeze_blocks": at_least(0, 0),  # The first N, and all that comes before them.
    "transfer.freeze": Key(""),  # Patterns of parameter names (`patterns.py`).
    "transfer.drop": Key(""),  # Patterns of the pretrained weights that a changed model may lack.
    "transfer.lora_rank": between(
        0, MAX_WIDTH, 0
    ),  # Above 0, LoRA, with init_from's weights frozen.
    "teacher": Key(""),  # A MODEL to distil from.
    "distill.kind": one_of("hard", "soft"),
    "distill.weight": between(0, 1, 0.5),  # The teacher's weight in the loss.
    "distill.temperature": positive(3.0),  # For soft distillation.
    # One side, or rows x columns. None: init_from's, or 32.
    "data.image_size": Key((), _is_size, f"a size such as 32 or 32x48, up to {MAX_SIDE}"),
    # Train at these heights, each for an equal part of the run: 24,32,32. None: data.image_size.
    "train.image_sizes": counts(1, MAX_SIDE, 1000),
    # Images for each place in a batch. The one whose last loss was highest is trained on.
    "train.candidates": between(1, 16, 1),
    "data.resize": one_of("auto", "crop", "pad", "squash"),  # auto: as init_from does, or crop.
    # Evaluation scales an image to the size over this, and keeps the middle. 0: init_from's, or 1.
    "data.crop_fraction": Key(0.0, lambda x: x == 0 or 0.1 <= x <= 1, "0, or from 0.1 to 1"),
    "data.interpolation": one_of("auto", "bicubic", "bilinear"),  # auto: init_from's, or bicubic.
    # auto: as init_from does, or by the data's mean and deviation. range: from -1 to 1.
    "data.normalize": one_of("auto", "range"),
    "data.channels": between(0, 4096, 0),  # Where the files leave it open. 3 is RGB.
    # How many bits of a 16-bit file hold the image. 0: as declared, or as the training set has it.
    "data.bit_depth": Key(0, lambda bits: bits == 0 or 8 <= bits <= 16, "0, or from 8 to 16"),
    "data.archive": Key(""),  # For `tfds:`, a file or URL to take in place of the dataset's host.
    "data.first_page": Key(False),  # Take a TIFF's first page for the image, and ignore its others.
    # How to read a table. Where one is empty, a well-known header is used. "none": there is none.
    "data.path_column": Key(""),
    "data.label_column": Key(""),  # Or several columns of 0 and 1, as cat,dog.
    "data.split_column": Key(""),
    "data.tag_separator": Key(""),  # Between the tags in a cell, such as | or space.
    "data.minus_one": one_of("", "no", "yes"),  # What -1 means in a tag's column.
    "data.check_labels": Key(True),  # Refuse labels that look like slips, numbers or masks.
    # Which images stay on one side of a split: auto, none, folder, or those that share a column.
    "data.group": Key("auto"),
    # Whether an id means the same subject as in the data of init_from, the teacher or other splits.
    "data.same_subjects": one_of("", "no", "yes"),
    "data.hold_out": Key(True),  # False trains on every image, of every split, and gives no score.
    "data.labelled": at_least(0, 0),  # Keep this many labels, balanced by class. 0: all.
    "data.unlabelled": Key(""),  # A SOURCE of further images, for a task that needs no labels.
    "data.skip_unreadable": Key(False),
    # Whether every training image is read before the first step. auto: up to 100,000 of them.
    "data.scan": one_of("auto", "always", "never"),
    "data.shuffle_buffer": at_least(0, 0),  # Rows of parquet files that are mixed. 0: choose.
    # A mask's value for "no label". -1: 255 among indices, and none among grey levels or colours.
    "data.ignore_index": between(-1, 2**16 - 1, -1),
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
    "model.window": between(
        0, MAX_SIDE, 0
    ),  # The side of attention's windows, in patches. 0: none.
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
    "model.distill_token": Key(False),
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
    "augment.flip": one_of("random", "alternate", "dihedral", "none"),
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

TRANSLATION = {
    "data.source_language": Key("de"),  # The files' extensions.
    "data.target_language": Key("en"),
    "data.vocab_size": between(8, 2**20, 8000),  # For both languages together.
    "data.max_length": between(2, 1024, 128),  # Tokens in a sentence.
    "data.skip_too_long": Key(False),
    "model.width": between(1, MAX_WIDTH, 512),
    "model.depth": between(1, MAX_DEPTH, 6),  # Of the encoder, and of the decoder.
    "model.num_heads": between(1, 1024, 8),
    "model.mlp_ratio": between(1, 64, 4.0),
    "model.pre_norm": Key(False),
    "model.residual_dropout": fraction(0.1),
    "model.dropout": fraction(0.0),  # On the attention weights and inside the MLP.
    "decode.length_penalty": between(0, 5, 1.0),
}

TASKS = {"classification": CLASSIFICATION, "translation": TRANSLATION}


def keys_of(task: str) -> dict[str, Key]:
    """Gives a task's keys. `own_keys.py` adds those that the user's own classes bring."""
    keys = {"task": one_of(task)} | COMMON | TASKS.get(task, CLASSIFICATION)
    if task in TASKS or is_reference(task):
        return keys
    from vit_jax.tasks import IMAGE_TASKS

    if task not in IMAGE_TASKS:
        known = ", ".join({**IMAGE_TASKS, **TASKS})
        raise InputError(f"task={task!r} is unknown. Use {known} or FILE.py:Name.")
    cls = IMAGE_TASKS[task]
    return keys | {
        f"loss.{name}": between(*cls.limits[name], x) if name in cls.limits else Key(x)
        for name, x in cls.settings().items()
    }


def nest(values: dict[str, Any]) -> ConfigDict:
    """Makes a locked config from dotted keys. It leaves the types to `loading.resolve`."""
    config = ConfigDict(type_safe=False)
    for name, value in values.items():
        section, _, key = name.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        (config[section] if section else config)[key] = value
    return config.lock()


def flatten(config: ConfigDict | dict[str, Any]) -> dict[str, Any]:
    """The config's values by dotted key."""
    values: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | dict):
            values |= {f"{name}.{key}": inner for key, inner in flatten(value).items()}
        else:
            values[name] = value
    return values


def default_config(task: str = "classification") -> ConfigDict:
    """Gives the config that a config file starts from. A mistyped key is an error in it."""
    return nest({name: key.default for name, key in keys_of(task).items()})


def typed(kind: type[T], *sections: ConfigDict, **others: Any) -> T:
    """Builds a dataclass from the keys of these config sections that are named like its fields."""
    values = {name: value for section in sections for name, value in section.items()} | others
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: values[field.name] for field in fields if field.name in values})
