"""Where an image model's architecture and first weights come from: the config, or another model."""

import dataclasses
import re
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from vit_jax.building.combinations import scratch_image_size
from vit_jax.building.models import build_image_model
from vit_jax.cache import checksum
from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.data.images.splits import Split
from vit_jax.inference.heads import HEADS
from vit_jax.inference.loader import load_classifier
from vit_jax.inference.own_modules import STORED, check_outputs, traced, warn_of_extra_positions
from vit_jax.inference.witness import Trust
from vit_jax.jobs.images import Start
from vit_jax.jobs.job import Variables
from vit_jax.messages import InputError, say, say_once
from vit_jax.models import ViT, initialization, specs


class FromScratch(Start):
    def __init__(self, config: ConfigDict, outputs: int, module: nn.Module | None) -> None:
        self.options, self.fingerprints = config.init.to_dict() if "init" in config else {}, {}
        self.module = build_image_model(config, outputs) if module is None else module
        resize = "crop" if config.data.resize == "auto" else config.data.resize
        self.geometry = Preprocessing(
            scratch_image_size(config), resize, bit_depth=config.data.bit_depth
        )
        check_outputs(self.module, self.geometry.size, outputs)

    def inputs_for(self, train: Split) -> tuple[Any, Preprocessing]:
        sample = train.spread_sample()
        return sample, self.geometry.measured_on(sample)

    def init(self, key: jax.Array, inputs: Any, preprocessing: Preprocessing) -> Variables:
        images = preprocessing.normalize(inputs)
        variables = dict(self.module.init(key, images, train=False, mutable=STORED))
        params = flatten_dict(variables["params"], sep="/")

        def sincos(params: Any) -> Any:
            if not (isinstance(self.module, ViT) and "positions" in params):
                return {}
            grid = specs.patch_grid(self.module, preprocessing.size)
            warn_of_extra_positions(self.module, params["positions"].shape[1], grid)
            return initialization.sincos_positions(params, grid)

        for name, start in (
            ("positions", sincos),
            ("attention", initialization.mimetic_attention),
            ("branches", initialization.zero_branches),
            ("convolutions", initialization.identity_convolutions),
        ):
            if (choice := self.options.get(name, "random")) != "random":
                if not (changed := start(params)):
                    say_once(f"Note: init.{name}={choice} knows none of this model's layers.")
                params |= changed
        return variables | {"params": unflatten_dict(params, sep="/")}


class Pretrained(Start):
    is_pretrained = True

    def __init__(self, config: ConfigDict, class_names: list[str], trust: Trust) -> None:
        self.options = config.transfer
        model = load_classifier(config.init_from, trust, "init_from", config.data.image_size)
        metadata, self.weights = model.metadata, model.weights
        self.origin = metadata
        self.fingerprints = {"init_from's weights": checksum(self.weights)[:16]}
        # A run rounds in the usual way whatever it starts from, so that every export can follow it.
        usual = {"rounding": Preprocessing.rounding, "trim": Preprocessing.trim}
        self.geometry = Preprocessing.from_json(metadata.preprocessing | usual)
        if config.data.bit_depth:
            self.geometry = dataclasses.replace(self.geometry, bit_depth=config.data.bit_depth)
        if config.data.resize != "auto":
            whole = {"resize": config.data.resize, "crop_fraction": 1.0}
            self.geometry = dataclasses.replace(self.geometry, **whole)

        source: Any = model.module
        self.module = self._with_options(source, config)
        same_head = metadata.class_names == class_names and self.options.method == "finetune"
        same_head &= getattr(source, "pool", None) == getattr(self.module, "pool", None)
        if not class_names:
            self.is_classifier = True  # Its features are scored, and need no head.
            self._replace_head(0)
        elif same_head and not self.options.new_head:
            self.is_classifier = True
            say("Keeping the head of init_from, which has the same classes as the data.")
        else:
            say(f"Giving init_from a new head, with {len(class_names)} output(s).")
            self._replace_head(len(class_names))

    def _with_options(self, source: Any, config: ConfigDict) -> nn.Module:
        model, frozen = config.model, self.options.freeze_blocks
        self.layers, self.depth = layer_numbers(source, self.geometry.size)
        if frozen > self.depth:
            raise InputError(
                f"transfer.freeze_blocks={frozen}, but init_from has {self.depth} blocks. "
                "Set it lower: 0 trains everything."
            )
        if not isinstance(source, ViT):
            asked = {name: model[name] for name in ("dropout", "drop_path") if model[name]}
            if lacking := [f"model.{name}" for name in asked if not hasattr(source, name)]:
                say(f"Warning: the model of init_from has no use for {', '.join(lacking)}.")
            return source.clone(**{name: x for name, x in asked.items() if hasattr(source, name)})
        pool = source.pool if model.pool == "auto" else model.pool
        if pool.removesuffix("+mean") != source.pool.removesuffix("+mean"):
            fits = "cls or cls+mean" if "cls" in source.pool else source.pool
            raise InputError(f"model.pool={pool} does not fit the tokens of init_from. Use {fits}.")
        options = {name: model[name] for name in ("dropout", "drop_path", "skip_unread")}
        return source.clone(pool=pool, **options)

    def _replace_head(self, num_classes: int) -> None:
        """It starts at zero, so that its first gradients do not disturb the layers below."""
        linear: dict[str, Any] = {"head": "linear"} if isinstance(self.module, ViT) else {}
        self.module = self.module.clone(num_classes=num_classes, **linear)
        images = jax.ShapeDtypeStruct((1, *self.geometry.size, 3), "float32")
        head = flatten_dict(traced(self.module, images)[1], sep="/")
        if num_classes and "params/head/kernel" not in head:
            raise InputError(
                'To be given a new head, the model must end in an nn.Dense named "head".'
            )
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
        layer = self.depth + 1 if name.startswith(HEADS) else self.layers.get(name, self.depth + 1)
        frozen = self.options.freeze_blocks and layer <= self.options.freeze_blocks
        return 0.0 if frozen else self.options.layer_decay ** (self.depth + 1 - layer)


def layer_numbers(module: nn.Module, size: tuple[int, int]) -> tuple[dict[str, int], int]:
    """Each parameter's layer, and the number of blocks, from the order in which they are used.

    What comes before the first block is layer 0, and what follows the last is one more layer.
    """
    names: list[str] = []

    def init(images: jax.Array) -> None:
        params = module.init(jax.random.key(0), images, train=False)["params"]
        names.extend(flatten_dict({"params": params}, sep="/"))

    jax.eval_shape(init, jax.ShapeDtypeStruct((1, *size, 3), "float32"))
    blocks = [found and found[0] for found in (re.match(r".*?blocks?_\d+/", n) for n in names)]
    order = list(dict.fromkeys(filter(None, blocks)))
    layers, latest = {}, 0
    for name, block in zip(names, blocks, strict=True):
        latest = order.index(block) + 1 if block else latest
        layers[name] = latest + (not block and 0 < latest == len(order))
    return layers, len(order)
