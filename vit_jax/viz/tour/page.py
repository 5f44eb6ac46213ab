"""Builds the page as one file: a template, its scripts, and the recorded arrays, packed small."""

import base64
import contextlib
import dataclasses
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import matplotlib
import numpy as np
from scipy import special

from vit_jax.messages import InputError, printable, say
from vit_jax.own_code import PACKAGE
from vit_jax.viz.pages import render

# Both scales vary in lightness and from blue to yellow, which most colour-blind readers can see.
_COLOURS = {"amount": "viridis", "signed": "PuOr_r"}
_SCRIPTS = ("arrays", "widgets", "attention")


def page_of(kind: str, title: str, model: Any, about: dict[str, Any], cases: list[Any]) -> str:
    """Renders a page, and drops layers from `about["budget"]` and the cases until it fits."""
    while True:
        budget = about.get("budget")
        kept = {"layers": budget.layers, "notes": budget.notes} if budget else {}
        page = _rendered(kind, title, model, about | kept, cases)
        if len(page.encode(errors="backslashreplace")) < MEGABYTES * 10**6:
            break
        if not budget or len(budget.layers) == 1:
            raise InputError(TOO_LARGE)
        # The first layer goes, unless the page opens at it.
        spare = 1 if budget.layers[0] == about["start"]["layer"] else 0
        for layers in (budget.layers, *(case["layers"] for case in cases)):
            del layers[spare]
    for note in (about | kept)["notes"]:
        say(f"Note: {note}")
    return page


def _rendered(kind: str, title: str, model: Any, about: dict[str, Any], cases: list[Any]) -> str:
    colours = {
        name: matplotlib.colormaps[scale](np.linspace(0, 1, 256), bytes=True)[:, :3].tolist()
        for name, scale in _COLOURS.items()
    }
    files = [Path(__file__).with_name(f"{name}.js") for name in _SCRIPTS]
    files.append(PACKAGE / f"{kind}.js")
    plain = {name: value for name, value in about.items() if name not in ("module", "budget")}
    return render(
        f"{kind}.html",
        title=printable(title),
        parameters=sum(x.size for name, x in model.weights.items() if name.startswith("params/")),
        scripts=[file.read_text(encoding="utf-8") for file in files],
        data={"model": plain, "cases": cases, "colours": colours},
        **about,
    )


# Arrays as text that a page can hold. `arrays.js` unpacks them.


MEGABYTES = 15
EXACT = 23  # The bits that a float32 has after its leading 1.
_BITS = (EXACT, 10, 7, 5)
TOO_LARGE = (
    f"Even one layer's attention would not fit in a page of {MEGABYTES} MB. Give fewer images or "
    "sentences, or draw a figure with --out=FILE.png."
)


@dataclasses.dataclass(frozen=True)
class Budget:
    """Which layers a page keeps, and in how many bits."""

    bits: int
    layers: list[int]
    depth: int

    @property
    def notes(self) -> list[str]:
        limit = f"To stay under {MEGABYTES} MB, this page"
        notes = []
        if self.bits < EXACT:
            notes += [f"{limit} rounds its vectors and attention weights by up to {self.error}."]
        if len(self.layers) < self.depth:
            kept = ", ".join(map(str, self.layers))
            notes += [
                f"{limit} has the attention of layer {kept} only. To keep more layers, give fewer "
                "inputs."
            ]
        return notes

    @property
    def error(self) -> str:
        return f"{100 * 2.0 ** -(self.bits + 1):.2g}%"


def budget_that_fits(numbers_in_a_layer: int, depth: int, wanted: int | None = None) -> Budget:
    """Estimates what fits in a page. Digits go first, and then layers other than `wanted`."""

    def room(bits: int) -> int:
        # Sign and exponent compress to about 4 bits, and base64 spends a letter on 6.
        return MEGABYTES * 10**6 * 6 // (bits + 4) // numbers_in_a_layer

    bits = next((bits for bits in _BITS if room(bits) >= depth), _BITS[-1])
    layers = np.linspace(depth - 1, 0, min(room(bits), depth)).round().astype(int)
    if not len(layers):
        raise InputError(TOO_LARGE)
    if wanted is not None:
        layers[np.abs(layers - wanted).argmin()] = wanted
    return Budget(bits, sorted(layers.tolist()), depth)


def rounded(array: np.ndarray, bits: int) -> np.ndarray:
    """Rounds float32 numbers to so many bits of mantissa."""
    words = np.ascontiguousarray(array, "<f4").view("<u4")
    spare = EXACT - bits
    half = (1 << spare) // 2
    return ((words + half) >> spare << spare).astype("<u4").view("<f4")


def packed(array: np.ndarray, bits: int = EXACT) -> dict[str, Any]:
    """Packs an array as all first bytes, then all second bytes and so on, which compresses well."""
    planes = rounded(array, bits).reshape(-1).view(np.uint8).reshape(-1, 4).T
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    data = b"".join(packer.compress(x.tobytes()) + packer.flush(zlib.Z_FULL_FLUSH) for x in planes)
    return {"shape": array.shape, "packed": base64.b64encode(data + packer.flush()).decode()}


def packed_layer(layer: dict[str, Any], bits: int) -> dict[str, Any]:
    """Packs what `layer_of` gave. A rounded page computes a plain layer's weights itself.

    The softmax magnifies an error in a score, so weights that were rounded on their own would not
    follow from the scores beside them. The queries and keys get the bits that keep the weights as
    exact as the page promises, which still takes less room than the weights would.
    """
    if bits == EXACT or not layer.get("plain"):
        return all_packed(layer, bits)
    names = [name for name in ("query", "key", "bias") if name in layer]
    true = layer["weights"]

    def is_enough(more: int) -> bool:
        weights = _weights(true, {name: np.float64(rounded(layer[name], more)) for name in names})
        return np.allclose(weights, true, rtol=2.0 ** -(bits + 1), atol=1e-12)

    enough = next(filter(is_enough, range(bits + 2, EXACT, 2)), EXACT)
    others = {name: x for name, x in layer.items() if name not in (*names, "weights")}
    if not true.all():
        others["mask"] = np.float32(true > 0)
    return all_packed(others, bits) | {name: packed(layer[name], enough) for name in names}


def all_packed(tree: Any, bits: int = EXACT) -> Any:
    return jax.tree.map(lambda x: packed(x, bits) if isinstance(x, np.ndarray) else x, tree)


# What went into one attention layer and what came out, recorded as the model runs.


Recorded = dict[tuple[str, ...], dict[str, Any]]


@contextlib.contextmanager
def recording_heads() -> Iterator[Recorded]:
    """Yields each layer's query, key and bias by its path.

    A subclass that changes them and then calls its parent is recorded after the change.
    """
    found: Recorded = {}

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        path = context.module.path
        is_attend = context.method_name == "attend" and len(args) >= 3
        if is_attend and all(getattr(x, "ndim", 0) == 4 for x in args[:2]):
            found[path] = {"query": args[0][0].swapaxes(0, 1), "key": args[1][0].swapaxes(0, 1)}
        output = method(*args, **kwargs)
        if context.method_name == "score_bias" and output is not None and path in found:
            found[path]["bias"] = output[0]
        return output

    # The page checks the weights against the equation, and a GPU's TF32 would fail that check.
    with nn.intercept_methods(intercept), jax.default_matmul_precision("highest"):
        yield found


def layer_of(weights: np.ndarray, recorded: dict[str, np.ndarray]) -> dict[str, Any]:
    """Returns what a page shows of a layer, whose weights are [heads, queries, keys].

    The field `plain` says whether the weights follow from the attention equation alone.
    """
    query = recorded.get("query")
    key = recorded.get("key")
    if query is None or key is None or (*query.shape[:2], key.shape[1]) != weights.shape:
        return {"weights": weights}
    is_plain = np.allclose(_weights(weights, recorded), weights, atol=1e-3)
    return recorded | {"weights": weights, "plain": bool(is_plain)}


def _weights(like: np.ndarray, vectors: dict[str, Any]) -> np.ndarray:
    """Follows the equation, and masks the pairs that have no weight in `like`."""
    query = vectors["query"]
    key = vectors["key"]
    scores = query @ key.mT * query.shape[-1] ** -0.5 + vectors.get("bias", 0)
    return special.softmax(np.where(like > 0, scores, -1e30), axis=-1)
