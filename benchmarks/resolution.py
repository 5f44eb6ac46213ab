"""High resolution: DINOv2-S beside transformers, and what the kernel and windows each give."""

import ctypes
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import psutil
from matplotlib.figure import Figure
from PIL import Image

import vit_jax
from benchmarks import harness, peers, pretrained
from benchmarks.waiting import seconds
from vit_jax.inference.image_runner import forward_of
from vit_jax.runtime.kernels import blockwise
from vit_jax.runtime.placement import Placement, Runtime
from vit_jax.training.build import prepare

DINO = f"hf:{pretrained.DINO}"


EVERY_WEIGHT = {"transfer.from_probe": False, "transfer.lora_rank": 0}  # For `finetune`.
EVERY_WEIGHT |= {"train.precision": "float32"}


def speed() -> None:
    """DINOv2-S's features in float32, taking turns with the transformers library.

    python -m benchmarks.resolution speed 518 1036 --peer-python=PYTHON_WITH_TRANSFORMERS
    """
    parser = harness.parser_with_peer(speed.__doc__)
    parser.add_argument("sides", nargs="+", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with peers.transformers_peer(args.peer_python, pretrained.DINO) as rate:
        for side in args.sides:
            row = peers.Row("features", side, 2, "float32", "eager:1 eager:2 compile:1")
            peers.race(f"{side} px", {"ours": row.ours()}, row.theirs(rate), args.rounds)


def memory() -> None:
    """The peak memory of `embed`, and the compiler's figure for a training step's activations.

    python -m benchmarks.resolution memory
    """
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(2):
            Image.effect_noise((1100, 1100), 50).save(Path(scratch, f"{number}.png"))
        for side in (518, 1036):
            command = [*harness.MAIN, "embed", DINO, scratch, f"--image-size={side}"]
            command += [f"--out={scratch}/features.npz"]
            cache = str(Path(scratch, ".cache"))
            peak = harness.run(*command, is_json=False, ANNOTATED_VIT_CACHE=cache).peak_gb
            rows.append([side, f"{peak:.2f} GB"])
    for row in rows:
        keys = {"data.source": "digits", "data.train_limit": 10, "data.eval_limit": 2}
        keys |= {"data.image_size": row[0], "train.batch_size": 2}
        experiment = prepare(vit_jax.load_config("finetune", keys | EVERY_WEIGHT))
        compiled = experiment.step.compiled(
            experiment.step.initial_state(), next(experiment.batches(range(1)))
        )
        row.append(f"{compiled.memory_analysis().temp_size_in_bytes / 1e9:.2f} GB")
    harness.print_table(["side", "`embed`", "a step, for each image"], rows)


SIDES = (224, 364, 518, 728, 1036)
WINDOW = 13


def _compiled(side: int, window: int, is_whole: bool, depth: int) -> tuple[Callable[[], Any], int]:
    """Gives a function that computes features, and for how many images: one on each device."""
    model = vit_jax.load(DINO, image_size=side)
    module = model.module.clone(window=window, depth=depth)
    placement = Placement.choose(Runtime(skip_unread=True), 1, 1)
    forward = forward_of(module, model.preprocessing, placement)
    weights = placement.put_weights(model.variables)
    pixels = placement.put_batch(model.preprocessing.noise(placement.mesh.size))
    with mock.patch.object(blockwise, "MANY_SCORES", 2**60 if is_whole else blockwise.MANY_SCORES):
        jax.clear_caches()
        compiled = forward._run.lower(weights, pixels, 1).compile()
    return lambda: compiled(weights, pixels).block_until_ready(), len(pixels)


def _seconds_of(side: int, window: int, is_whole: bool) -> float:
    run, count = _compiled(side, window, is_whole, 12)
    return min(seconds(run) for _ in range(2 if side < 600 else 1)) / count


def _megabytes_of(side: int, window: int, is_whole: bool) -> float:
    """How far the process grows for an image in three blocks, which is one turn of the windows.

    The compiler's own figure leaves out the buffers of its fused products, and so the scores.
    """
    run, count = _compiled(side, window, is_whole, 3)
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is free but kept would hide the growth.
    sizes = [psutil.Process().memory_info().rss]
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run)
        while not running.done():
            sizes.append(psutil.Process().memory_info().rss)
            time.sleep(0.005)
    return (max(sizes) - sizes[0]) / count / 1e6


def cost() -> None:
    """Time, memory and accuracy against the tokens: full attention, the kernel, and windows.

    python -m benchmarks.resolution cost CAMVID

    Draws docs/figures/attention_cost.png. The accuracy is that of a frozen segmenter with 10
    training images, on 20 of `val`, up to 518 px.
    """
    keys = {"data.source": sys.argv[1], "data.ignore_index": 11, "data.score_test": False}
    keys |= {"data.train_limit": 10, "data.eval_limit": 20, "runtime.tensorboard": False}
    keys |= {"train.steps": 100, "train.batch_size": 2}
    forms = {"full attention": 0, "the kernel": 0, f"the kernel, windows of {WINDOW}": WINDOW}
    found: dict[str, list[list[float]]] = {name: [] for name in forms}
    for side, (name, window) in itertools.product(SIDES, forms.items()):
        is_whole = name == "full attention"
        costs = (measure(side, window, is_whole) for measure in (_seconds_of, _megabytes_of))
        row = [(side // 14) ** 2, *costs, np.nan]
        if not is_whole and side <= 518:
            more = {"data.image_size": side, "model.window": window}
            row[-1] = (
                100
                * harness.train_here(vit_jax.load_config("segmentation", keys | more))["val_miou"]
            )
        found[name].append(row)
    _draw(found)


def _draw(found: dict[str, list[list[float]]]) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    titles = "seconds an image", "MB an image, in 3 blocks", "val mIoU (%), frozen"
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 3), titles, strict=True), 1):
        for (name, rows), mark in zip(found.items(), "os^", strict=True):
            axes.plot(
                *np.array(rows)[:, [0, column]].T, f"{mark}-", label=name if column == 1 else ""
            )
        axes.set(xlabel="tokens", title=title, ylim=(0, None) if column < 3 else None)
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(harness.FIGURES / "attention_cost.png", dpi=100)
    cells = [[name, *(f"{x:.4g}" for x in row)] for name, rows in found.items() for row in rows]
    harness.print_table(["form", "tokens", *titles], cells)


if __name__ == "__main__":
    harness.choose(speed, memory, cost)
