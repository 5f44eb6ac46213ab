"""Training at ImageNet's size: the start, loading, collectives and checkpoints."""

import argparse
import contextlib
import io
import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks import harness
from vit_jax import load_config

Item = tuple[bytes, int]  # A JPEG file, and its class.
SMALL_VIT = {"model.width": 32, "model.depth": 1, "model.num_heads": 2}
QUIET = {"runtime.tensorboard": False, "train.eval_every_epochs": 0}


def write_parquet(file: Path, items: Iterable[Item], names: list[str]) -> None:
    """Writes the Hugging Face layout, in row groups of 100 as its own tools do."""
    import pyarrow.parquet

    images, labels = zip(*items, strict=True)
    table = pyarrow.table({"image": [{"bytes": data} for data in images], "label": labels})
    about = json.dumps({"info": {"features": {"label": {"names": names}}}})
    file.parent.mkdir(parents=True, exist_ok=True)
    table = table.replace_schema_metadata({"huggingface": about})
    pyarrow.parquet.write_table(table, file, row_group_size=100)


def write_tar(file: Path, items: Iterable[Item], names: list[str]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as archive:
        for key, (data, label) in enumerate(items):
            for field, content in (("jpg", data), ("cls", str(label).encode())):
                member = tarfile.TarInfo(f"{key}.{field}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def small_jpegs(count: int, seed: int) -> Iterator[Item]:
    """Gives different images of 32x32, in 1,000 classes and sorted by class."""
    random = np.random.default_rng(seed)
    sheet = Image.fromarray(random.integers(256, size=(300, 300, 3), dtype="B"))
    sheet = sheet.resize((2032, 2032))
    for number, place in enumerate(random.choice(2000**2, count, replace=False).tolist()):
        left, top = divmod(place, 2000)
        sheet.crop((left, top, left + 32, top + 32)).save(file := io.BytesIO(), "JPEG")
        yield file.getvalue(), number * 1000 // count


def million() -> None:
    """The time to the first step, and the memory from then on, with 1,280,000 small JPEGs.

    python -m benchmarks.scale million FOLDER [--write]

    `--write` only writes the shards, which take 5 GB, and has the tars indexed.
    """
    parser = argparse.ArgumentParser(description=million.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--steps", type=int, default=100, help="of 1,024 images")
    args = parser.parse_args()
    writers = {"parquet": write_parquet, "tar": write_tar}
    os.environ["ANNOTATED_VIT_CACHE"] = str(args.folder / "cache")
    if args.write:
        from vit_jax.datasets.sources import open_source

        names = [f"class {n}" for n in range(1000)]
        for split, count, seed in (("train", 1_280_000, 0), ("validation", 50_000, 1)):
            items = small_jpegs(count, seed)
            for shard in range(count // 10_000):
                some = list(itertools.islice(items, 10_000))
                for kind, write in writers.items():
                    write(args.folder / kind / f"{split}-{shard:05}.{kind}", some, names)
        started = time.perf_counter()
        open_source(args.folder / "tar")
        return print(f"Indexing the tars took {time.perf_counter() - started:.0f} s.")

    rows = []
    for kind in writers:
        keys = SMALL_VIT | {"data.source": args.folder / kind, "train.batch_size": 1024}
        keys |= {"model.patch_size": 16, "train.log_every": 1, "train.checkpoint_every": 25}
        seconds, memory = _watch(keys, args.steps)
        sizes = [max(part) for part in np.array_split(memory, 4)]
        rows.append([kind, f"{seconds:.0f} s", ", ".join(f"{x:.2f}" for x in sizes)])
    print(harness.machine(), end="\n\n")
    harness.print_table(["source", "to the first step", "most GB in each quarter of the run"], rows)


def _watch(keys: dict[str, object], steps: int) -> tuple[float, list[float]]:
    """Gives the seconds to the first logged step, and samples of the memory from then on.

    The first sample is the largest that was seen before that step.
    """
    with tempfile.TemporaryDirectory() as workdir:
        command = [*harness.MAIN, "--config=mini_vit", f"--workdir={workdir}", *harness.flags(keys)]
        log = Path(workdir, "metrics.jsonl")
        started = time.time()
        seconds = 0.0
        memory = [0.0]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not log.exists() or log.read_bytes().count(b"\n") < steps:
                if process.poll() is not None:
                    sys.exit(f"{' '.join(command)} failed")
                memory.append(process.memory_info().rss / 1e9)
                if not log.exists():
                    seconds = time.time() - started
                    memory = [max(memory)]
                time.sleep(0.1)
            process.kill()
    return seconds, memory


def photographs_in_parquet(folder: Path, root: Path, count: int) -> Path:
    """Writes so many copies of a folder's JPEGs as the `train` of a source, with no other split."""
    files = itertools.cycle(sorted(folder.rglob("*.jpg")))
    # What follows a JPEG's end is ignored, and keeps parquet from storing a copy only once.
    items = ((next(files).read_bytes() + str(n).encode(), n % 10) for n in range(count))
    write_parquet(root / "train-0.parquet", items, list("abcdefghij"))
    return root


def loading() -> None:
    """Photographs decoded, cropped to 224 and batched, beside PyTorch's DataLoader with Pillow.

    python -m benchmarks.scale loading IMAGES_FOLDER --peer-python=PYTHON_WITH_TORCH
    """
    from benchmarks.waiting import print_ratios
    from vit_jax.data.threads import cores
    from vit_jax.training.build import prepare

    parser = harness.parser_with_peer(loading.__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    steps = 16
    size = 128
    keys = SMALL_VIT | {"train.batch_size": size, "data.scan": "never", "data.hold_out": False}
    keys |= {"data.val_fraction": 0, "augment.crop_uniform": "area", "augment.crop_area": 0.08}
    with tempfile.TemporaryDirectory() as scratch:
        source = photographs_in_parquet(args.images, Path(scratch), steps * size)
        experiment = prepare(load_config("imagenet_vit_s16", keys | {"data.source": source}))

        def ours() -> float:
            from vit_jax.datasets.blocks import CACHE

            CACHE.__init__()  # Each round reads the row groups again.
            started = time.perf_counter()
            count = sum(len(batch["pixels"]) for batch in experiment.batches(range(steps)))
            return count / (time.perf_counter() - started)

        def theirs() -> float:
            options = "--file", args.images, "--batch", size, "--steps", steps, "--workers", cores()
            return harness.peer(args.peer_python, "load", *options).output["images_per_second"]

        ours()
        rounds = [{"ours": ours(), "DataLoader": theirs()} for _ in range(args.rounds)]
    print(harness.machine(), end="\n\n")
    print_ratios("images/s", rounds, "DataLoader")


def collectives() -> None:
    """The numbers in the collectives of a step with sharded parameters, on 8 devices.

    python -m benchmarks.scale collectives
    """
    from vit_jax.training.build import prepare

    keys = {"data.source": "digits", "model.size": "B", "model.depth": 4, "data.image_size": 224}
    keys |= {"runtime.devices": 8, "runtime.shard_parameters": True, "runtime.micro_batch": 4096}
    operation = r"= (.*?) (?:all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\("
    rows = []
    for size in (8, 64):
        experiment = prepare(load_config("mini_vit", keys | {"train.batch_size": size}))
        batch = next(experiment.batches(range(1)))
        step = experiment.step
        results = re.findall(operation, step.compiled(step.initial_state(), batch).as_text())
        shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
        count = sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
        rows.append([size, f"{count / 1e6:.1f}M", f"{count / experiment.parameters:.2f}"])
    harness.print_table(["batch", "numbers", "times the parameters"], rows)


def checkpoint() -> None:
    """How long the loop waits for a checkpoint of ViT-S with Adam, and how long writing it takes.

    python -m benchmarks.scale checkpoint
    """
    from benchmarks.waiting import print_ratios, seconds
    from vit_jax.runtime.startup import keep_freed_memory
    from vit_jax.training import run
    from vit_jax.training.build import prepare
    from vit_jax.training.saving import saving

    keys = {"data.source": "digits", "data.train_limit": 64, "data.eval_limit": 8}
    keys |= QUIET | {"model.size": "S", "data.image_size": 224}
    experiment = prepare(load_config("mini_vit", keys))
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        request = run.Request(Path(folder))
        stack.enter_context(run.claimed(experiment, request))
        saver = stack.enter_context(saving(experiment, run.begin(experiment, request, {})))
        state = experiment.step.initial_state()
        steps = itertools.count(1)

        def wait(for_all: bool) -> float:
            saver.poll(wait=True)
            return seconds(lambda: saver.save(state, {"step": next(steps)}, [], wait=for_all))

        rounds = [{"in the background": wait(False), "whole": wait(True)} for _ in range(6)][1:]
    print(f"{harness.machine()}: {statistics.median(x['whole'] for x in rounds):.2f} s whole\n")
    print_ratios("s", rounds, "whole")


def flowers() -> None:
    """A cut-down `imagenet_vit_s16` at 224 px, from parquet, on two processes of this machine.

    python -m benchmarks.scale flowers FLOWERS_FOLDER
    """
    folders = sorted(Path(sys.argv[1]).glob("*/"))
    items = [(x.read_bytes(), n) for n, f in enumerate(folders) for x in sorted(f.glob("*.jpg"))]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        names = [folder.name for folder in folders]
        write_parquet(data / "train-0.parquet", (x for n, x in enumerate(items) if n % 5), names)
        write_parquet(data / "validation-0.parquet", items[::5], names)
        keys = QUIET | {"data.source": data, "data.scan": "never", "data.val_fraction": 0.05}
        keys |= {"model.width": 96, "model.depth": 2, "train.precision": "float32"}
        keys |= {"train.batch_size": 32, "train.steps": 300, "train.checkpoint_every": 100}
        keys |= {"runtime.coordinator": "127.0.0.1:9911", "runtime.num_processes": 2}
        keys |= {"runtime.devices": 1, "runtime.shard_parameters": True}
        command = [*harness.MAIN, "--config=imagenet_vit_s16", f"--workdir={scratch}/run"]
        processes = [
            subprocess.Popen(command + harness.flags(keys | {"runtime.process_id": number}))
            for number in range(2)
        ]
        sys.exit(max([process.wait() for process in processes]))


if __name__ == "__main__":
    harness.choose(million, loading, collectives, checkpoint, flowers)
