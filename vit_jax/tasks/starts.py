"""Where an image model's architecture and first weights come from: the config, or another model."""

import abc
import dataclasses
import re
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from vit_jax.cache import checksum
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.splits import Split
from vit_jax.inference.loader import read_model, stored_module
from vit_jax.inference.own_modules import check_logits
from vit_jax.messages import InputError, say
from vit_jax.models import ResNet, ViT, initialization, specs
from vit_jax.models.stems import ConvStem
from vit_jax.tasks.combinations import model_dimensions, scratch_image_size
from vit_jax.tasks.task import Variables

HEADS = ("params/head/", "params/distill_head/", "params/pre_logits/")


class Start(abc.ABC):
    module: nn.Module
    geometry: Preprocessing  # Enough to read the pictures. `inputs_for` adds the normalisation.
    fingerprints: dict[str, str]

    @abc.abstractmethod
    def inputs_for(self, train: Split) -> tuple[Any, Preprocessing]:
        """The arrays that `init` needs, and the model's whole preprocessing."""

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: Any, preprocessing: Preprocessing) -> Variables: ...

    def rate_scale(self, name: str) -> float:
        return 1.0


class FromScratch(Start):
    def __init__(self, config: ConfigDict, num_classes: int, module: nn.Module | None) -> None:
        self.options, self.fingerprints = config.init, {}
        self.module = build_image_model(config, num_classes) if module is None else module
        resize = "crop" if config.data.resize == "auto" else config.data.resize
        self.geometry = Preprocessing(scratch_image_size(config), resize)
        if module is not None:
            check_logits(module, self.geometry.size, num_classes)

    def inputs_for(self, train: Split) -> tuple[Any, Preprocessing]:
        sample = train.spread_sample()
        return sample, self.geometry.measured_on(sample)

    def init(self, key: jax.Array, inputs: Any, preprocessing: Preprocessing) -> Variables:
        variables = dict(self.module.init(key, preprocessing.normalize(inputs), train=False))
        variables.pop("outputs", None)
        if not isinstance(self.module, ViT | ResNet):  # The `init` keys know only our layers.
            return variables
        params = flatten_dict(variables["params"], sep="/")
        if self.options.positions == "sincos" and isinstance(self.module, ViT):
            grid = specs.patch_grid(self.module, preprocessing.size)
            params |= initialization.sincos_positions(params, grid)
        if self.options.attention == "mimetic":
            params |= initialization.mimetic_attention(params)
        if self.options.branches == "zero":
            params |= initialization.zero_branches(params)
        if self.options.convolutions == "identity":
            params |= initialization.identity_convolutions(params)
        return variables | {"params": unflatten_dict(params, sep="/")}


def build_image_model(config: ConfigDict, num_classes: int) -> nn.Module:
    channels = config.stem.channels
    residual_layers = config.stem.residual_layers or (0,) * len(channels)
    stem = ConvStem(channels, residual_layers, config.stem.norm, config.stem.whiten_stride)
    if config.model.name == "resnet":
        return ResNet(num_classes, stem)
    fields = config.model.to_dict() | model_dimensions(config)
    del fields["name"], fields["size"]
    fields["pool"] = fields["pool"].replace("auto", "cls")
    return ViT(num_classes, stem=stem if channels else None, **fields)


class Pretrained(Start):
    def __init__(self, config: ConfigDict, class_names: list[str]) -> None:
        self.options = config.transfer
        metadata, self.weights = read_model(config.init_from, config.data.image_size)
        if metadata.task != "classification":
            raise InputError(f"init_from needs an image model, and {config.init_from} is not one.")
        self.origin = metadata
        self.fingerprints = {"init_from's weights": checksum(self.weights)[:16]}
        self.geometry = Preprocessing.from_json(metadata.preprocessing)
        if config.data.resize != "auto":
            whole = {"resize": config.data.resize, "crop_fraction": 1.0}
            self.geometry = dataclasses.replace(self.geometry, **whole)

        source: Any = stored_module(metadata, config.init_from)
        self.module = self._with_options(source, config)
        same_head = metadata.class_names == class_names and self.options.method == "finetune"
        same_head &= getattr(source, "pool", None) == getattr(self.module, "pool", None)
        if same_head and not self.options.new_head:
            say("Keeping the head of init_from, which has the same classes as the data.")
        else:
            say(f"Giving init_from a new head, for the data's {len(class_names)} classes.")
            self._replace_head(len(class_names))

    def _with_options(self, source: Any, config: ConfigDict) -> nn.Module:
        model, frozen = config.model, self.options.freeze_blocks
        self.depth = source.depth if isinstance(source, ViT) else 0
        if frozen > self.depth:
            raise InputError(
                f"transfer.freeze_blocks={frozen}, but init_from has {self.depth} blocks. "
                "Set it lower: 0 trains everything."
            )
        if not isinstance(source, ViT):
            return source
        pool = source.pool if model.pool == "auto" else model.pool
        if ("cls" in pool) != ("cls" in source.pool):
            fits = "cls or cls+mean" if "cls" in source.pool else "mean"
            raise InputError(f"model.pool={pool} does not fit the tokens of init_from. Use {fits}.")
        options = {name: model[name] for name in ("dropout", "drop_path", "skip_unread")}
        return source.clone(pool=pool, **options)

    def _replace_head(self, num_classes: int) -> None:
        """It starts at zero, so that its first gradients do not disturb the layers below."""
        linear: dict[str, Any] = {"head": "linear"} if isinstance(self.module, ViT) else {}
        self.module = self.module.clone(num_classes=num_classes, **linear)
        images = jax.ShapeDtypeStruct((1, *self.geometry.size, 3), "float32")
        shapes = jax.eval_shape(
            lambda x: self.module.init(jax.random.key(0), x, train=False), images
        )
        head = flatten_dict({"params": shapes["params"]}, sep="/")
        self.weights = {name: x for name, x in self.weights.items() if not name.startswith(HEADS)}
        self.weights |= {
            n: np.zeros(x.shape, x.dtype) for n, x in head.items() if n.startswith(HEADS)
        }

    def warn_of_changes(self, data: ConfigDict, splits: dict[str, Split]) -> None:
        """For a run that goes on from an earlier one on the same data, and is compared with it."""
        before = self.origin.config
        if before.get("data.source") != data.source:
            return
        if "val" in splits and splits["val"].fingerprint() != self.origin.inputs.get("val data"):
            say(
                "Warning: this val split is not init_from's, and may hold pictures that init_from "
                "was trained on, which flatters the score. Train that again on today's data first."
            )
        for key, inherits in (("image_size", ()), ("resize", "auto")):
            old = before[f"data.{key}"]
            old = tuple(old) if isinstance(old, list) else old
            if inherits not in (old, data[key]) and old != data[key]:
                say(f"Warning: init_from had data.{key}={old}, and this run has {data[key]}.")

    def inputs_for(self, train: Split) -> tuple[Any, Preprocessing]:
        return self.weights, self.geometry

    def init(self, key: jax.Array, inputs: Any, preprocessing: Preprocessing) -> Variables:
        return unflatten_dict(inputs, sep="/")

    def rate_scale(self, name: str) -> float:
        """Early layers hold general features, which need the least change. 0 freezes."""
        if name.startswith((*HEADS, "params/norm/")):
            return 1.0
        block = re.match(r"params/block_(\d+)/", name)
        layer = int(block[1]) + 1 if block else 0  # Patches, positions and a stem are layer 0.
        frozen = self.options.freeze_blocks and layer <= self.options.freeze_blocks
        return 0.0 if frozen else self.options.layer_decay ** (self.depth + 1 - layer)
