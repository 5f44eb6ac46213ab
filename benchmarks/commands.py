"""The time and memory of whole commands."""

import argparse
import dataclasses
import functools
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import vit_jax
from benchmarks import harness


def sprint() -> None:
    """How much sooner `sprint` reaches the reference's accuracy than the peer ends its 20 epochs.

        python -m benchmarks.commands sprint --peer-python=PYTHON_WITH_TORCH

    Each time is of the whole command, with the test evaluation. The first run has empty caches, and
    a seed that no later run shares. The peer is timed in its best mode right after each run.
    """
    parser = harness.parser_with_peer(sprint.__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-mode", help="its best mode, if that is known already")
    args = parser.parse_args()

    time_peer = functools.partial(harness.peer_training_seconds, args.peer_python)
    best = args.peer_mode or min(harness.peer_modes(), key=time_peer)
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANNOTATED_VIT_CACHE"] = cache
        for seed in (args.seeds, *range(args.seeds)):
            run = harness.train("sprint", {"seed": seed})
            peer_seconds = time_peer(best)
            row = [seed, "warm" if rows else "empty", f"{run.output['test_accuracy']:.2%}"]
            row += [f"{run.seconds:.1f} s", f"{peer_seconds:,.0f} s"]
            rows.append([*row, f"{peer_seconds / run.seconds:.0f}"])
    print(harness.machine(), end="\n\n")
    peer = f"the peer's 20 epochs ({best})"
    harness.print_table(["seed", "caches", "test accuracy", "time", peer, "times sooner"], rows)


def probe() -> None:
    """`linear_probe` on 5,000 CIFAR-10 images, with its features in each precision.

        python -m benchmarks.commands probe float32 int8

    The time is of the whole command, with empty caches and the test evaluation. Only the backbone's
    download is left out, if it has been fetched before.
    """
    rows = []
    for precision in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as cache:
            overrides = {"data.train_limit": 5000, "transfer.precision": precision}
            run = harness.train("linear_probe", overrides, ANNOTATED_VIT_CACHE=cache)
        accuracy = f"{run.output['test_accuracy']:.2%}"
        rows.append([precision, accuracy, f"{run.seconds:,.0f} s", f"{run.peak_gb:.2f} GB"])
    print(harness.machine(), end="\n\n")
    harness.print_table(["features", "test accuracy", "time", "peak memory"], rows)


SIDE = 128
# A model so small that the data decides the time.
CONFIG = {
    "data.image_size": SIDE,
    "model.patch_size": 32,
    "model.depth": 1,
    "train.epochs": 1,
    "train.batch_size": 100,
    "runtime.tensorboard": False,
}


def streaming() -> None:
    """Memory and time of one streamed epoch, with some images and with ten times as many.

    python -m benchmarks.commands streaming
    """
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (2_500, 25_000):
            folder = harness.noise_folder(Path(scratch, str(count)), count + 20, SIDE)
            for stream in ("always", "never"):
                overrides = CONFIG | {"data.source": folder, "runtime.stream": stream}
                run = harness.train("mini_vit", overrides, ANNOTATED_VIT_CACHE=f"{folder}-{stream}")
                rate = f"{run.output['images_per_second']:,.0f}"
                rows.append(
                    [f"{count:,}", stream, f"{run.peak_gb:.2f} GB", f"{run.seconds:.0f} s", rate]
                )
    print(harness.machine(), end="\n\n")
    harness.print_table(
        ["images", "`runtime.stream`", "peak memory", "whole command", "images/s"], rows
    )


BEAMS = (1, 5)
ROUNDS = 3


def decoding() -> None:
    """Sentences a second with and without the key-value cache, once everything is compiled.

    python -m benchmarks.commands decoding MODEL SENTENCES_FILE
    """
    parser = argparse.ArgumentParser(description=decoding.__doc__)
    parser.add_argument("model")
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--limit", type=int, default=200)
    args = parser.parse_args()
    model = vit_jax.load(args.model)
    lines = args.sentences.read_text(encoding="utf-8-sig").splitlines()[: args.limit]
    encoded = [model.tokenizer.encode(line) for line in lines]
    rates = defaultdict(list)
    for _, beam, cached in itertools.product(range(1 + ROUNDS), BEAMS, (True, False)):
        started = time.perf_counter()
        model.search(encoded, beam, use_cache=cached)
        rates[beam, cached].append(len(lines) / (time.perf_counter() - started))
    medians = {key: f"{statistics.median(values[1:]):.1f}" for key, values in rates.items()}
    harness.print_table(
        ["beam", "sentences/s with the cache", "without"],
        [[beam, medians[beam, True], medians[beam, False]] for beam in BEAMS],
    )


def sweep() -> None:
    """Ten `quickstart` trials as one sweep, and as ten commands, with warm caches.

    python -m benchmarks.commands sweep
    """
    rates = (0.001, 0.002)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ANNOTATED_VIT_CACHE"] = f"{scratch}/cache"
        harness.train("quickstart", {"data.score_test": False})
        vary = f"--vary=optimizer.learning_rate={','.join(map(str, rates))}"
        flags = ["--config=quickstart", f"--workdir={scratch}/sweep", vary, "--seeds=5"]
        trials = [
            {"data.score_test": False, "optimizer.learning_rate": rate, "seed": seed}
            for rate in rates
            for seed in range(5)
        ]
        apart = sum(harness.train("quickstart", trial).seconds for trial in trials[:5])
        started = time.perf_counter()
        subprocess.run([*harness.MAIN, "sweep", *flags], check=True, capture_output=True)
        together = time.perf_counter() - started
        apart += sum(harness.train("quickstart", trial).seconds for trial in trials[5:])
    print(harness.machine(), end="\n\n")
    row = [f"{apart:.0f} s", f"{together:.0f} s", f"{together / apart:.2f}"]
    harness.print_table(["ten commands", "one sweep", "ratio"], [row])


# Every command and its Python twin, on a small and a large input, from an empty and a warm cache.


@dataclasses.dataclass(frozen=True)
class Job:
    """A command's words, and its twin's code. Both are filled in with `inputs_of`'s fields."""

    words: str
    twin: str = ""
    keeps: str = ""  # The field under which later jobs find what this one has written.


BACKBONE = "hf:facebook/dinov2-small"
SHORT = {"train.epochs": 5, "runtime.tensorboard": False}
JOBS = {
    "classify": Job(
        "--config=classify --config.data.source={images} --workdir={out}",
        "vit_jax.train(vit_jax.load_config('classify', {{'data.source': '{images}'}}), out)",
        keeps="model",
    ),
    "sweep": Job(
        "sweep --config=quickstart --config.data.source={images} --seeds={seeds} --workdir={out} "
        + " ".join(harness.flags(SHORT)),
        "vit_jax.sweep('quickstart', out, seeds={seeds}, "
        "overrides={{'data.source': '{images}'}} | {short})",
        keeps="sweep",
    ),
    "compare": Job("compare {sweep}", "vit_jax.compare('{sweep}')"),
    "evaluate": Job("evaluate {model} --data={new}", "vit_jax.load('{model}').evaluate('{new}')"),
    "predict": Job("predict {model} {new}", "vit_jax.load('{model}').predict({files})"),
    "embed": Job(
        "embed {backbone} {new} --out={out}.npz", "vit_jax.load('{backbone}').embed({files})"
    ),
    "search": Job(
        "search {model} {new} --like={files[0]}",
        "vit_jax.search('{model}', '{new}', like='{files[0]}')",
    ),
    "audit": Job("audit {images}", "vit_jax.audit('{images}')"),
    "label": Job(
        "label {images} --label-column=none --next=10",
        "vit_jax.Labelling('{images}', label_column='none').next(10)",
    ),
    "serve": Job("serve {model} --port=0"),
    "explain": Job("explain {model} {explained} --out={out}.html"),
    "report": Job("report {model} --out={out}.html"),
    "export": Job(
        "export {model} --format=safetensors --out={out}",
        "vit_jax.save(vit_jax.load('{model}'), out)",
    ),
    "translate": Job("translate {translator}", "vit_jax.load('{translator}').translate({lines})"),
}
TWICE = """
import json, sys, time
seconds = []
for out in sys.argv[1:]:
    started = time.perf_counter()
    import vit_jax
    {twin}
    seconds.append(time.perf_counter() - started)
print(json.dumps(seconds))
"""
# How many images, images to explain, trials and sentences each input has.
SIZES = {"small": (30, 1, 2, 1), "large": (200, 2, 6, 500)}


def inputs_of(size: str, classes: Path, folder: Path) -> dict[str, Any]:
    """Copies images to train on, and as many new ones. An earlier call's copies are kept."""
    from vit_jax.translation.parallel_text import toy_corpus

    count, explained, seeds, sentences = SIZES[size]
    fields: dict[str, Any] = {x: folder / size / x for x in ("images", "new", "model", "sweep")}
    homes = sorted(classes.glob("*/"))
    each = count // len(homes)
    for home in homes if not fields["new"].exists() else ():
        drawn = np.random.default_rng(count).permutation(sorted(home.iterdir()))
        for name, part in (("images", drawn[:each]), ("new", drawn[each : 2 * each])):
            (fields[name] / home.name).mkdir(parents=True)
            for file in part:
                shutil.copy(file, fields[name] / home.name)
    files = sorted(map(str, fields["new"].glob("*/*")))
    lines = toy_corpus()["train"][0][:sentences]
    fields |= {"files": files, "explained": " ".join(files[:explained]), "lines": lines}
    fields |= {"seeds": seeds, "short": SHORT, "backbone": BACKBONE}
    return fields | {"translator": folder / "translator"}


def seconds_to_serve(command: list[str], files: list[str], cache: str) -> float:
    """Times `serve` from its start until it has answered eight clients for all these files."""
    started = time.perf_counter()
    options: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    environment = os.environ | {"ANNOTATED_VIT_CACHE": cache}
    with subprocess.Popen(command, env=environment, **options) as server:
        try:
            address = server.stdout.readline().strip().rstrip("/")
            directly = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def ask(file: str) -> bytes:
                with directly.open(f"{address}/predict", Path(file).read_bytes(), 60) as answer:
                    return answer.read()

            with ThreadPoolExecutor(8) as clients:
                list(clients.map(ask, files))
            return time.perf_counter() - started
        finally:
            server.terminate()


def time_job(name: str, fields: dict[str, Any], with_twin: bool) -> list[float]:
    """Returns the command's seconds from an empty cache and again, and then its twin's."""
    job = JOBS[name]
    times = []
    with tempfile.TemporaryDirectory() as scratch:
        cache = f"{scratch}/cache"
        for out in (f"{scratch}/first", f"{scratch}/again"):
            command = [*harness.MAIN, *job.words.format(**fields, out=out).split()]
            command += fields["lines"] if name == "translate" else []
            if name == "serve":
                times.append(seconds_to_serve(command, fields["files"], cache))
            else:
                times.append(
                    harness.run(*command, is_json=False, ANNOTATED_VIT_CACHE=cache).seconds
                )
        if job.keeps and not fields[job.keeps].exists():
            shutil.move(out, fields[job.keeps])
        if job.twin and with_twin:
            script = TWICE.format(twin=job.twin.format(**fields))
            command = [sys.executable, "-c", script, f"{scratch}/call", f"{scratch}/second call"]
            printed = harness.run(*command, is_json=False, ANNOTATED_VIT_CACHE=f"{cache} 2").output
            times += json.loads(printed.splitlines()[-1])
    return times


def every() -> None:
    """Times each command and its Python twin, and prints a row as soon as it is known.

        python -m benchmarks.commands every FOLDER_OF_CLASSES SCRATCH [JOB ...] [--peer-python=...]

    SCRATCH keeps the inputs, and the models that `classify` and `sweep` make for the later jobs.
    Its path may have no space. The job `peer` is `embed`'s work in the transformers library.
    """
    parser = harness.parser_with_peer(every.__doc__)
    parser.add_argument("classes", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "peer"])
    parser.add_argument("--sizes", default="small,large")
    parser.add_argument("--without-twins", action="store_true")
    args = parser.parse_intermixed_args()
    scratch = args.scratch.absolute()
    if "translate" in args.jobs and not (scratch / "translator").exists():
        harness.train("translate_toy", SHORT | {"train.epochs": 2}, scratch / "translator")
    inputs = {size: inputs_of(size, args.classes, scratch) for size in args.sizes.split(",")}

    print(harness.machine(), end="\n\n")
    print("| command | input | empty cache | warm cache | from Python | called again |")
    print("|---" * 6 + "|")
    for name, (size, fields) in itertools.product(args.jobs, inputs.items()):
        if name == "peer":
            script = harness.ROOT / "benchmarks" / "transformers_peer.py"
            work = ["features", BACKBONE.removeprefix("hf:"), fields["new"], scratch / "peer.npz"]
            times = [harness.run(args.peer_python, script, *work).seconds]
        else:
            times = time_job(name, fields, with_twin=not args.without_twins)
        cells = [f"{each:.1f}" for each in times] + [""] * (4 - len(times))
        print(f"| `{name}` | {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    harness.choose(every, sprint, probe, streaming, decoding, sweep)
