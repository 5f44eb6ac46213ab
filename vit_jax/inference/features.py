"""Features of many pictures. A picture goes through a model once, whichever command asks."""

import dataclasses
import re
from collections.abc import Callable

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.interpreters.partial_eval import dce_jaxpr

from vit_jax.cache import cached_rows, digest
from vit_jax.data.images.splits import DECODER, Split
from vit_jax.inference.image_runner import ImageRunner, Pick, picked, the_features


def cached_features(
    runner: ImageRunner, pick: Pick = the_features
) -> Callable[[Split, str], np.ndarray]:
    """The key is the very operations and weights that lead to them, so any edit takes effect."""
    variables = unflatten_dict(runner.weights, sep="/")
    pixels = jax.ShapeDtypeStruct((1, *runner.preprocessing.size, 3), "uint8")
    whole = jax.make_jaxpr(picked(runner.module, runner.preprocessing, pick))(variables, pixels)
    needed, used = dce_jaxpr(whole.jaxpr, [True])
    weights = [np.asarray(x) for x, on in zip(jax.tree.leaves(variables), used, strict=False) if on]
    key = digest(
        re.sub(r" at 0x\w+", "", str(needed)),
        *map(np.asarray, whole.consts),
        *weights,
        (DECODER, dataclasses.astuple(runner.preprocessing), jax.default_backend()),
    )

    def features(split: Split, title: str) -> np.ndarray:
        if jax.process_count() > 1:  # Hosts compute together, so none may skip what it has.
            return runner.run(pick, split, title)
        return cached_rows(
            key, split.hashes, lambda rows: runner.run(pick, split.take(rows), title)
        )

    return features
