"""The sets of features that a probe chooses among, and the one pass that computes them."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.cache import MAX_ROW_BYTES
from vit_jax.data.image_split import ImageSplit
from vit_jax.inference.image_runner import ImageRunner, Pick, pick_head_inputs, picked, scratch_file
from vit_jax.messages import InputError, cannot_write
from vit_jax.models import ViT
from vit_jax.models.taps import tap
from vit_jax.runtime.jaxprs import needed, product_flops
from vit_jax.workdir.modules import has_own_code

GRID = 7  # On traffic signs, 7x7 cells gave 92% where 4x4 gave 89%, by cross-validation.
MAX_FOR_CHOOSING = 1000  # The features are chosen on a sample of so many images.
ROWS_AT_ONCE = 500
POOLED = -1  # In place of a number of cells: the vector that the model's own head would read.


class Tap(NamedTuple):
    """What is read of one block. `models/taps.py` says what `cells` means."""

    block: int
    cells: int


Taps = tuple[Tap, ...]


@dataclasses.dataclass(frozen=True)
class FeatureSet:
    words: str
    blocks: tuple[int, ...] = ()  # With none, the head reads what the model's own head would.
    cells: int = 0

    @property
    def taps(self) -> Taps:
        return tuple(Tap(block, self.cells) for block in self.blocks) or self.summary

    @property
    def summary(self) -> Taps:
        """The short vector that stands for an image in the model that `read_by` returns."""
        return (Tap(max(self.blocks, default=-1), POOLED),)

    def read_by(self, vit: Any) -> Any:
        """Returns the model whose head reads these features. It has no block after the last."""
        if not self.blocks:
            return vit
        depth = max(self.blocks) + 1
        return vit.clone(depth=depth, head_blocks=self.blocks, head_grid=self.cells)


LAST = FeatureSet("the last block")


def feature_sets(choice: str, module: Any, image_size: tuple[int, int]) -> dict[str, FeatureSet]:
    """Returns the sets that `transfer.features` allows. Only our own ViTs have any but the last."""
    # Windows are laid out from the last block, so they would move if later blocks were dropped.
    can_be_tapped = isinstance(module, ViT) and not has_own_code(module) and not module.window
    if choice == "last" or (choice == "auto" and not can_be_tapped):
        return {"last": LAST}
    if not can_be_tapped:
        raise InputError(f"transfer.features={choice} needs a plain ViT. Set it to last.")
    depth = module.depth
    cells = min(GRID, *module.patch_grid(image_size))
    middle = sorted({(depth - 1) // 2, (3 * depth - 1) // 4})

    def run(first: int, last: int) -> FeatureSet:
        words = f"the pooled tokens of blocks {first + 1} to {last + 1}"
        return FeatureSet(words, tuple(range(first, last + 1)))

    numbers = " and ".join(str(block + 1) for block in middle)
    sets = {
        "last": LAST,
        "last_third": run(2 * depth // 3, depth - 1),
        "first_half": run(0, (depth - 1) // 2),
        "all": run(0, depth - 1),
        "grid": FeatureSet(f"a {cells}x{cells} grid from blocks {numbers}", tuple(middle), cells),
    }
    return sets if choice == "auto" else {choice: sets[choice]}


class Features:
    """Computes images' features, each at most once, and keeps them in temporary files."""

    def __init__(self, runner: ImageRunner) -> None:
        self.runner = runner
        self._files: dict[Tap, _RowFile] = {}
        self._pass = functools.cache(self._new_pass)

    def compute(self, images: ImageSplit, sets: Iterable[FeatureSet], title: str) -> None:
        """Runs the model once on each image that lacks any of these sets."""
        taps = _taps_of(sets)
        files = [self._files.setdefault(each, _RowFile()) for each in taps]
        rows = np.flatnonzero(~np.all([file.has(images.hashes) for file in files], axis=0))
        if not len(rows):
            return
        missing = images if len(rows) == len(images) else images.take(rows)
        run = self._pass(taps)
        # The features of more images would only push each other out of the cache.
        if len(rows) * run.row_bytes <= MAX_ROW_BYTES:
            batches: Iterable[np.ndarray] = [run.runner.cached(missing, title, run.pick)]
        else:
            batches = run.runner.batches(run.pick, missing, title)
        done = 0
        for batch in batches:
            parts = np.split(batch, np.cumsum(run.widths)[:-1], axis=1)
            for file, part in zip(files, parts, strict=True):
                file.add(missing.hashes[done : done + len(batch)], part)
            done += len(batch)

    def last_block(self, images: ImageSplit, sets: Iterable[FeatureSet], title: str) -> np.ndarray:
        """Returns `LAST`'s features, and leaves these sets in the cache for a later `compute`."""
        run = self._pass(_taps_of([LAST, *sets]))
        rows = run.runner.cached(images, title, run.pick)
        return rows[:, : run.widths[0]].astype(np.float32)  # LAST's tap sorts first.

    def read(self, hashes: np.ndarray, taps: Taps) -> np.ndarray:
        """Returns [images, features] for images that have been computed."""
        parts = [self._files[each].read(hashes) for each in taps]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def batches(self, hashes: np.ndarray, chosen: FeatureSet) -> Iterator[np.ndarray]:
        for start in range(0, len(hashes), ROWS_AT_ONCE):
            yield self.read(hashes[start : start + ROWS_AT_ONCE], chosen.taps)

    def flops(self, sets: Iterable[FeatureSet]) -> float:
        """Counts one image's pass."""
        return self._pass(_taps_of(sets)).flops

    def _new_pass(self, taps: Taps) -> "_Pass":
        runner = self.runner
        vit: Any = runner.module
        fit = runner.preprocessing
        widths: list[int] = []

        def pick_taps(pooled: jax.Array, sown: dict[str, Any], _: Any) -> jax.Array:
            def read(block: int, cells: int) -> jax.Array:
                if cells != POOLED:
                    return tap(vit, sown["blocks"][0][block], vit.patch_grid(fit.size), cells)
                return sown[f"features_{block}"][0]

            parts = [read(*each) for each in taps]
            widths[:] = [part.shape[1] for part in parts]
            # 16 bits halve the cache. An int8 graph is checked to more digits than they hold.
            dtype = jnp.float32 if runner.precision == "int8" else jnp.float16
            return jnp.concatenate(parts, axis=-1).astype(dtype)

        pick: Pick = pick_head_inputs  # Any model has these, and `label` caches the same ones.
        if taps != LAST.taps:
            pooled = tuple(each.block for each in taps if each.cells == POOLED)
            runner = runner.with_model(vit.clone(num_classes=0, head_blocks=pooled), runner.weights)
            pick = pick_taps
        inputs = unflatten_dict(runner.weights, sep="/"), fit.noise(1)
        traced = jax.make_jaxpr(picked(runner.module, fit, pick))(*inputs)
        (row,) = traced.out_avals
        row_bytes = row.size * row.dtype.itemsize
        return _Pass(runner, pick, widths or [row.size], row_bytes, product_flops(needed(traced)))


def _taps_of(sets: Iterable[FeatureSet]) -> Taps:
    return tuple(sorted({each for chosen in sets for each in (*chosen.taps, *chosen.summary)}))


class _Pass(NamedTuple):
    """A forward pass that gives some taps side by side."""

    runner: ImageRunner
    pick: Pick
    widths: list[int]
    row_bytes: int
    flops: float


class _RowFile:
    """Rows on disk, found by their images' hashes. In memory, 50,000 wide ones would not fit."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self._file: Any = None

    def has(self, hashes: np.ndarray) -> np.ndarray:
        return np.array([each in self._places for each in hashes.tolist()], bool)

    def add(self, hashes: np.ndarray, rows: np.ndarray) -> None:
        try:
            if not self._file:
                self._file = scratch_file()
                self._row = np.dtype((rows.dtype, rows.shape[1:]))
            for each, row in zip(hashes.tolist(), rows, strict=True):
                if each not in self._places:
                    self._file.write(row.astype(self._row.base).tobytes())
                    self._places[each] = len(self._places)
            self._file.flush()
        except OSError as error:
            raise cannot_write("the features", error, "ANNOTATED_VIT_CACHE") from error

    def read(self, hashes: np.ndarray) -> np.ndarray:
        every = np.memmap(self._file, self._row, "r", shape=len(self._places))
        return every[[self._places[each] for each in hashes.tolist()]]
