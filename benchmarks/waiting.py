"""What users wait for outside a training step: pretrained models, photographs and start-up."""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import vit_jax
from benchmarks import harness
from vit_jax.config.keys import PRECISIONS
from vit_jax.data.decoding import DecodeOptions, read_image
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.datasets.sources.folder import find_images
from vit_jax.export import export


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def print_ratios(unit: str, rounds: list[dict[str, float]], *bases: str) -> None:
    """Each ratio is the median of the rounds' own, with their range."""

    def ratio(name: str, base: str) -> str:
        each = [found[name] / found[base] for found in rounds]
        return f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"

    rows = [
        [name, f"{statistics.median(found[name] for found in rounds):.3g}"]
        + [ratio(name, base) for base in bases]
        for name in rounds[0]
    ]
    harness.print_table(["", unit, *(f"times {base}" for base in bases)], rows)


def inference() -> None:
    """A hub model in each precision, beside its ONNX exports.

    python -m benchmarks.waiting inference NAME

    It needs the `onnx` extra. The exports get the best of their batch sizes in each round.
    """
    import onnxruntime

    parser = argparse.ArgumentParser(description=inference.__doc__)
    parser.add_argument("name")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--data", default="", help="for the int8 export's own check")
    args = parser.parse_args()
    pixels = np.random.default_rng(0).integers(256, size=(args.images, 224, 224, 3), dtype="B")
    models = {each: vit_jax.load(f"hf:{args.name}", precision=each) for each in PRECISIONS}
    sessions = {}
    with tempfile.TemporaryDirectory() as scratch:
        for each, data in (("float32", ""), ("int8", args.data)):
            file = Path(scratch, f"{each}.onnx")
            print(export(models["float32"], "onnx", file, precision=each, source=data))
            sessions[each] = onnxruntime.InferenceSession(file)

    def exported_rate(session: Any, batch: int) -> float:
        parts = np.split(np.float32(pixels[:8]), 8 // batch)
        return 8 / sum(seconds(session.run, None, {"pixels": part}) for part in parts)

    def one_round() -> dict[str, float]:
        rates = {f"ours, {p}": len(pixels) / seconds(m.outputs, pixels) for p, m in models.items()}
        for each, session in sessions.items():
            rates[f"exported, {each}"] = max(exported_rate(session, n) for n in (1, 4))
        return rates

    rounds = [one_round() for _ in range(1 + args.rounds)][1:]
    print(harness.machine(), end="\n\n")
    print_ratios("images/s", rounds, "exported, float32", "ours, float32")


def photographs() -> None:
    """A 12-megapixel JPEG, read for a 224 px model: whole, and reduced while decoding.

    python -m benchmarks.waiting photographs IMAGES_FOLDER

    Each is a mosaic of the folder's images at their own size, so it has a photograph's detail.
    """
    images = [read_image(file) for file in find_images(Path(sys.argv[1]))]
    mosaic = Image.new("RGB", (4000, 3000))
    file = io.BytesIO()
    for index, place in enumerate(np.ndindex(12, 10)):
        mosaic.paste(images[index % len(images)], (place[0] * 334, place[1] * 300))
    mosaic.save(file, "JPEG", quality=90)
    fit = Preprocessing((224, 224), crop_fraction=0.875)
    ways = {"whole": DecodeOptions(), "reduced": DecodeOptions(**fit.reading)}

    def read(reading: DecodeOptions) -> np.ndarray:
        return fit.fit(read_image(io.BytesIO(file.getvalue()), reading))

    rounds = [{name: 1000 * seconds(read, way) for name, way in ways.items()} for _ in range(9)]
    gap = np.abs(np.subtract(*map(read, ways.values()), dtype=int)).mean()
    print(f"{harness.machine()}. {file.tell() / 1e6:.1f} MB. Levels differ by {gap:.1f} of 255.\n")
    print_ratios("ms", rounds, "reduced")


def seconds_to_first_step(workdir: Path, cache: Path) -> float:
    """The run is then stopped, which leaves a checkpoint."""
    command = [
        *harness.MAIN,
        "--config=mini_vit",
        f"--workdir={workdir}",
        "--config.train.log_every=1",
    ]
    environment = os.environ | {"ANNOTATED_VIT_CACHE": str(cache)}
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=environment) as process:
        while not (workdir / "metrics.jsonl").exists():
            if process.poll() is not None:
                sys.exit(f"{' '.join(command)} failed")
            time.sleep(0.05)
        process.terminate()
        return time.perf_counter() - started


def start_up() -> None:
    """Times `mini_vit` to its first step with empty caches, and `predict` with warm ones.

    python -m benchmarks.waiting start_up
    """
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        Image.new("RGB", (32, 32)).save(image := scratch / "image.png")
        cold = [
            seconds_to_first_step(scratch / f"run {n}", scratch / f"cache {n}") for n in range(3)
        ]
        command = (*harness.MAIN, "predict", scratch / "run 0", image, "--json")
        cache = str(scratch)
        warm = [harness.run(*command, ANNOTATED_VIT_CACHE=cache).seconds for _ in range(10)][1:]
    print(harness.machine(), end="\n\n")
    medians = [f"{statistics.median(each):.2f}" for each in (cold, warm)]
    harness.print_table(["seconds to the first step", "seconds to predict"], [medians])


if __name__ == "__main__":
    harness.choose(inference, photographs, start_up)
