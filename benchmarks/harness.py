"""What the benchmarks share: running whole commands, counting FLOPs, and printing tables."""

import argparse
import dataclasses
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
MAIN = (sys.executable, str(ROOT / "main.py"))
FIGURES = ROOT / "docs" / "figures"
TUNING = {"data.score_test": False, "train.eval_every_epochs": 0, "runtime.tensorboard": False}


@dataclasses.dataclass
class Outcome:
    output: Any  # The JSON that the command printed.
    seconds: float
    peak_gb: float


def run(*command: object, is_json: bool = True, **environment: str) -> Outcome:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdout=out, stderr=log, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0)
        log.seek(0)
        if status:
            sys.exit(f"{' '.join(words)} failed:\n{log.read()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Outcome(json.load(out) if is_json else out.read(), seconds, peak / 1e9)


def choose(*jobs: Callable[[], None]) -> None:
    """Runs the job that the command's first word names. The job reads the other words."""
    named = {job.__name__: job for job in jobs}
    if not sys.argv[1:] or sys.argv[1] not in named:
        sys.exit("\n".join(f"{name}: {job.__doc__}" for name, job in named.items()))
    named[sys.argv.pop(1)]()


def flags(overrides: dict[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def train(
    config: str, overrides: dict[str, object], workdir: Path | None = None, **environment: str
) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        where = f"--workdir={workdir or scratch}"
        return run(*MAIN, f"--config={config}", where, *flags(overrides), **environment)


def train_here(config: Any) -> dict[str, Any]:
    """In this process, for runs whose start-up is not being timed."""
    import vit_jax

    with tempfile.TemporaryDirectory() as workdir:
        return vit_jax.train(config, workdir)


def scored_pixels(model: Any, count: int) -> np.ndarray:
    """The first images of the split that the model's run was scored on."""
    from vit_jax.inference.evaluation import find

    examples = find(model, "", None).examples
    images = (examples.read(name) for name in examples.ids[:count])
    return np.stack([model.preprocessing.fit(image) for image in images])


def peer_modes() -> list[str]:
    has_bf16 = re.search(r"\b(avx512_|amx_)?bf16\b", cpu_info())
    return ["eager", "compile", *(["bf16", "compile-bf16"] if has_bf16 else [])]


def parser_with_peer(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch")
    return parser


def peer(python: str, *arguments: object) -> Outcome:
    return run(python, ROOT / "benchmarks" / "torch_peer.py", *arguments)


def peer_training_seconds(python: str, mode: str) -> float:
    """What the peer's 20 epochs of CIFAR-10 would take, at its rate now."""
    outcome = peer(python, "speed", "--mode", mode, "--steps", 10)
    return 20 * 50_000 / outcome.output["images_per_second"]


def noise_folder(root: Path, count: int, side: int) -> Path:
    """An image folder of ten classes, for timings in which the images do not matter."""
    random = np.random.default_rng(0)
    for index in range(count):
        folder = root / ("train" if index >= 20 else "test") / str(index % 10)
        folder.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(side, side, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")
    return root


def cpu_info() -> str:
    return Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""


def machine() -> str:
    import jax

    from vit_jax.runtime.startup import usable_cores

    info = cpu_info()
    names = [line.partition(": ")[2] for line in info.splitlines() if line.startswith("model name")]
    processor = names[0] if names else platform.processor()
    return f"{usable_cores()} cores of {processor}, jax {jax.__version__}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
