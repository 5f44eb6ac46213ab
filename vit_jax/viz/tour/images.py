"""The numbers of a page about images."""

import inspect
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax import own_code
from vit_jax.data.neighbours import unit
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.evidence import cell_grid, evidence_in, in_users_units
from vit_jax.messages import printable
from vit_jax.own_code import PACKAGE
from vit_jax.viz import attention
from vit_jax.viz.explain import chosen, class_number
from vit_jax.viz.pages import uri
from vit_jax.viz.tour.page import (
    all_packed,
    budget_that_fits,
    layer_of,
    packed_layer,
    page_of,
    recording_heads,
)
from vit_jax.workdir.modules import classes_in

TOP_CLASSES = 5
CHANNELS = 32  # How many of a token's channels the page shows.


def image_page(
    model: Classifier,
    title: str,
    images: list[tuple[str, np.ndarray]],
    layer: int | None = None,
    head: int | None = None,
    label: str | None = None,
) -> str:
    """Returns the page for these names and fitted pixels, open at `layer`, `head` and `label`."""
    wanted = None if label is None else class_number(model, label)
    about: dict[str, Any] = {"grid": cell_grid(model), "size": model.preprocessing.size}
    about |= {"outputs": len(model.class_names), "finished": model.task.finished}
    about["has_probabilities"] = about["finished"] == "probabilities"
    try:
        inside = _Inside(model, len(images), layer, head)
        about |= inside.about
    except attention.NoAttention as error:
        if not model.class_names or (layer, head) != (None, None):
            raise
        inside = None
        about["notes"] = [f"{error} So this page has only its answer."]

    cases = []
    names = [name for name, _ in images]
    for number, (name, pixels) in enumerate(images, start=1):
        if names.count(name) > 1:
            name += f" ({number})"
        case, by_layer = inside.of(pixels) if inside else ({}, None)
        if model.class_names:
            case |= _answer(model, pixels, by_layer, wanted)
        cases.append(
            case | {"name": printable(name), "image": uri(model.preprocessing.shown(pixels))}
        )
    return page_of("viz/tour/images", title, model, about, cases)


class _Inside:
    """Records what happens inside a model with attention, for one image at a time."""

    def __init__(self, model: Classifier, count: int, layer: int | None, head: int | None) -> None:
        self.model = model
        self.variables = jax.device_put(model.variables)
        self.look = jax.jit(self._look)
        noise = model.preprocessing.noise(1)[0]
        shapes = self.look.eval_shape(self.variables, noise)
        depth, heads, tokens, _ = shapes["weights"].shape
        chosen("head", head, heads)  # Each raises if the number is out of range.
        chosen("layer", layer, depth)
        numbers = sum(x.size for x in jax.tree.leaves(shapes["heads"])) // depth
        numbers += (heads + 1 + 2 / depth) * tokens**2 + 3 * tokens * CHANNELS
        self.budget = budget_that_fits(int(count * numbers), depth, layer)
        (seen,) = attention.image_attention(model, noise[None])
        self.seen = seen
        module = model.module
        own_files = own_code.files_behind(classes_in(module))
        others = iter(getattr(module, "learned", ()))
        named = {"cls_token": "class token", "distill_token": "distillation token"}
        coords = {token: place for place, token in np.ndenumerate(seen.patches)}
        self.about = {
            "tokens": [
                "patch at row {}, column {}".format(*coords[token])
                if token in coords
                else named.get(next(others, ""), f"extra token {token}")
                for token in range(tokens)
            ],
            "patches": seen.patches.ravel().tolist(),
            "readout": seen.readout.tolist(),
            "budget": self.budget,
            "depth": depth,
            "is_hierarchical": len(shapes["by_layer"]) <= depth,
            "heads": heads,
            "width": shapes["stream"].shape[-1],
            "start": {
                "layer": self.budget.layers[-1] if layer is None else layer,
                "head": head or 0,
            },
            "module": module,
            "block_files": list(dict.fromkeys([*_BLOCK_FILES, *own_files])),
            "files": {
                name: _file_of(getattr(type(module), name, type(module).__call__))
                for name in _STAGES
            },
        }

    def _look(self, variables: Any, pixels: jax.Array) -> dict[str, Any]:
        model = self.model
        images = self.model.preprocessing.normalize(pixels[None])
        with recording_heads() as recorded:
            found = attention.traced(model, variables, images)
        weights = attention.attention_in(model, found)
        states = [found["first"], *found["blocks"]]
        stream = [attention.as_tokens(model, x) for x in states]
        if len({x.shape[:2] for x in stream}) != 1 or len(stream) != len(weights) + 1:
            raise attention.NoAttention(
                "This model's blocks do not each attend once to all tokens."
            )
        in_blocks = {
            block: vectors
            for block in model.backbone.blocks
            for path, vectors in recorded.items()
            if path[: len(block)] == block
        }

        def read_early(tokens: jax.Array) -> jax.Array:
            return attention.traced(model, variables, images, {"last": tokens})["outputs"][0]

        before, after = found.get("placing", (stream[0],) * 2)
        widest = max(x.shape[-1] for x in stream)
        stream = [jnp.pad(x, ((0, 0), (0, 0), (0, widest - x.shape[-1]))) for x in stream]
        # The head can read only the states that have the last state's shape.
        readable = list(itertools.takewhile(lambda x: x.shape == states[-1].shape, states[::-1]))
        return {
            "weights": weights,
            "heads": [in_blocks.get(block, {}) for block in model.backbone.blocks],
            "stream": jnp.concatenate(stream),
            "positions": (after - before)[0],
            "embedded": before[0],
            "by_layer": jax.lax.map(read_early, jnp.stack(readable[::-1])),
        }

    def of(self, pixels: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        found = jax.device_get(self.look(self.variables, pixels))
        patches = self.seen.patches.ravel()
        rows = patches if len(found["embedded"]) > patches.max() else slice(-len(patches), None)
        positions = found["positions"][rows]
        stream = found["stream"]
        layers = [
            layer_of(found["weights"][n], found["heads"][n])
            | {"likeness": _likeness(stream[n + 1, patches] - stream[n + 1, patches].mean(axis=0))}
            for n in self.budget.layers
        ]
        rounded = {
            "embedded": found["embedded"][rows, :CHANNELS],
            "positions": positions[:, :CHANNELS],
            "positionLikeness": _likeness(positions) if positions.any() else None,
            "read": np.einsum("t,ltw->lw", self.seen.readout, stream)[:, :CHANNELS],
        }
        rollout = self.seen.on_grid(attention.rollout(found["weights"]))
        case = all_packed(rounded, self.budget.bits) | all_packed({"rollout": rollout})
        case["layers"] = [packed_layer(layer, self.budget.bits) for layer in layers]
        return case, found["by_layer"]


_BLOCK_FILES = ("vit_jax/models/blocks.py", "vit_jax/models/attention.py")
_STAGES = ("embed_patches", "add_positions", "pooled", "readout")


def _file_of(method: Any) -> str:
    file = Path(inspect.unwrap(method).__code__.co_filename)
    if file == PACKAGE / "models" / "options.py":  # Its methods only add options to the paper's.
        file = file.with_name("vit.py")
    return file.relative_to(PACKAGE.parent).as_posix() if PACKAGE in file.parents else file.name


def _likeness(vectors: np.ndarray) -> np.ndarray:
    return unit(vectors) @ unit(vectors).T


def _answer(
    model: Classifier, pixels: np.ndarray, by_layer: np.ndarray | None, wanted: int | None
) -> dict[str, Any]:
    outputs = model.outputs(pixels[None]) if by_layer is None else by_layer
    values = in_users_units(model.task, outputs)
    top = np.argsort(-values[-1], kind="stable")[:TOP_CLASSES].tolist()
    if wanted is not None and wanted not in top:
        top.append(wanted)
    found = evidence_in(model, pixels)
    numbers = {"values": values[:, top], "evidence": found.maps[top]}
    numbers |= {"whole": found.whole[top], "blank": found.blank[top]}
    names = [printable(model.class_names[number]) for number in top]
    label = 0 if wanted is None else top.index(wanted)
    return all_packed(numbers) | {"classes": names, "label": label}
