"""What `label` saves, how well it knows its own accuracy, and how `serve` bears a load."""

import argparse
import http.client
import io
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
from PIL import Image
from scipy import stats
from sklearn.linear_model import LogisticRegression

import vit_jax
from benchmarks import harness
from vit_jax.datasets.sources.folder import find_images

BUDGETS = (100, 200, 400)


def choosing() -> None:
    """Plays a user who labels what `label` asks for, beside one who labels at random.

        python -m benchmarks.apps choosing FOLDER_OF_CLASSES

    Each seed takes nine tenths of the folder as its pool. The error is on the pool's unlabelled
    images, by `label`'s own head and by a logistic regression, which took no part in the choice.
    """
    with vit_jax.Labelling(sys.argv[1], label_column="none") as session:
        list(session.compute_features())
        truth = np.array([Path(path).parent.name for path in session.paths])
        features = session._features
        everything = np.arange(len(truth))
        for name in np.unique(truth):
            session.add_class(name)

        def give(rows: np.ndarray) -> None:
            for name in np.unique(truth[rows]):
                session.label(rows[truth[rows] == name].tolist(), name)

        def measure() -> list[float]:
            blank = session.having(status="")
            done = session.having(status="labelled")
            started = time.perf_counter()
            summary = session.summary()
            seconds = time.perf_counter() - started
            guesses = [x["suggestion"] for x in session.images(blank)]
            other = LogisticRegression(C=100, max_iter=1000).fit(features[done], truth[done])
            errors = [np.mean(x != truth[blank]) for x in (guesses, other.predict(features[blank]))]
            return [*errors, 1 - summary["accuracy"], seconds]

        found: dict[tuple[str, int], list[list[float]]] = {}
        for seed in range(5):
            order = np.random.default_rng(seed).permutation(everything)
            for how in ("chosen", "at random"):
                session.mark(everything.tolist(), "")
                session.mark(order[len(order) * 9 // 10 :].tolist(), "removed")
                for count in range(20, BUDGETS[-1] + 1, 20):
                    give(
                        np.array(session.worth_labelling(20))
                        if how == "chosen"
                        else order[count - 20 : count]
                    )
                    if count in BUDGETS:
                        found.setdefault((how, count), []).append(measure())

    rows = []
    for (how, count), runs in found.items():
        error, other, estimate, seconds = np.array(runs).T
        cells = [f"{x.mean():.1%} ± {100 * x.std(ddof=1):.1f}" for x in (error, other, estimate)]
        worst = 100 * np.abs(estimate - error).max()
        rows.append([f"{count}, {how}", *cells, f"{worst:.1f}", f"{seconds.max():.2f} s"])
    header = [
        "labels",
        "error",
        "by logistic regression",
        "its estimate",
        "off by at most",
        "to learn",
    ]
    harness.print_table(header, rows)
    for column, name in enumerate(header[1:3]):
        gaps = np.subtract(found["chosen", 200], found["at random", 400])[:, column] * 100
        low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
        print(
            f"200 chosen less 400 at random, {name}: {gaps.mean():+.1f} ({low:+.1f} to {high:+.1f})"
        )


def serving() -> None:
    """Loads `serve` on loopback with 16 clients, in rounds that alternate with `predict`.

        python -m benchmarks.apps serving MODEL IMAGES [--rounds=5] [--requests=10000]

    `predict`'s rate is that of its output's lines, after its first batch, so start-up is left out.
    """
    parser = argparse.ArgumentParser(description=serving.__doc__)
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    files = list(find_images(args.images))[:448]
    bodies = [Path(file).read_bytes() for file in files]

    def predict() -> tuple[float, list[list[float]]]:
        command = [sys.executable, "-u", harness.MAIN[1], "predict", args.model, *files, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            lines = [(time.perf_counter(), json.loads(line)) for line in process.stdout]
        rate = (len(lines) - 64) / (lines[-1][0] - lines[63][0])
        return rate, [line["probabilities"] for _, line in lines]

    def client(numbers: range) -> list[tuple[int, float, list[float]]]:
        connection = http.client.HTTPConnection(address.hostname, address.port)
        answers = []
        for number in numbers:
            started = time.perf_counter()
            connection.request("POST", "/predict", bodies[number % len(bodies)])
            found = json.load(connection.getresponse())["probabilities"]
            answers.append((number % len(bodies), time.perf_counter() - started, found))
        return answers

    command = [*harness.MAIN, "serve", args.model, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = urlsplit(server.stdout.readline())
            rows = []
            each = args.requests // args.rounds
            for number in range(1, args.rounds + 1):
                alone, expected = predict()
                started = time.perf_counter()
                with ThreadPoolExecutor(16) as pool:
                    parts = pool.map(client, (range(n, each, 16) for n in range(16)))
                    answers = [answer for part in parts for answer in part]
                rate = each / (time.perf_counter() - started)
                gap = max(np.abs(np.subtract(x, expected[n])).max() for n, _, x in answers)
                latency = statistics.median(seconds for _, seconds, _ in answers)
                memory = psutil.Process(server.pid).memory_info().rss / 1e6
                rows.append([number * each, f"{alone:.1f}", f"{rate:.1f}", f"{rate / alone:.2f}"])
                rows[-1] += [f"{latency:.2f} s", f"{memory:.0f} MB", f"{gap:.0e}"]
        finally:
            server.terminate()
    print(harness.machine())
    header = [
        "requests",
        "predict, images/s",
        "serve",
        "ratio",
        "median wait",
        "memory",
        "largest gap",
    ]
    harness.print_table(header, rows)


def huge() -> None:
    """Sends `serve` four PNGs of 119 megapixels at once, and small requests beside them.

    python -m benchmarks.apps huge MODEL SMALL_IMAGE [--mode=RGB]

    The memory is the server's peak resident size, sampled every 20 ms.
    """
    parser = argparse.ArgumentParser(description=huge.__doc__)
    parser.add_argument("model")
    parser.add_argument("image", type=Path)
    parser.add_argument("--mode", default="RGB", help="Pillow's, such as RGBA")
    args = parser.parse_args()
    small = args.image.read_bytes()
    file = io.BytesIO()
    blocks = Image.open(args.image).convert(args.mode).resize((119, 100))
    blocks.resize((11_900, 10_000), Image.Resampling.NEAREST).save(file, "PNG", compress_level=1)
    large = file.getvalue()

    def seconds_for(body: bytes) -> float:
        connection = http.client.HTTPConnection(address.hostname, address.port, timeout=300)
        started = time.perf_counter()
        connection.request("POST", "/predict", body)
        answer = connection.getresponse()
        if answer.status != 200:
            sys.exit(f"A request got {answer.status}: {answer.read()!r}")
        return time.perf_counter() - started

    def peak_memory(until: list[Future[float]]) -> float:
        peak = 0
        while not all(job.done() for job in until):
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        return peak / 1e9

    command = [*harness.MAIN, "serve", args.model, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = urlsplit(server.stdout.readline())
            process = psutil.Process(server.pid)
            alone = statistics.median(seconds_for(small) for _ in range(5))
            idle = process.memory_info().rss / 1e9
            waits = []
            with ThreadPoolExecutor(5) as pool:
                jobs = [pool.submit(seconds_for, large) for _ in range(4)]
                peak = pool.submit(peak_memory, jobs)
                while not all(job.done() for job in jobs):
                    time.sleep(0.2)
                    waits.append(seconds_for(small))
        finally:
            server.terminate()
    print(harness.machine())
    figures = {
        "a small request, alone": f"{alone:.2f} s",
        "beside the load, median": f"{statistics.median(waits):.2f} s",
        f"beside the load, the longest of {len(waits)}": f"{max(waits):.2f} s",
        "the last large request": f"{max(job.result() for job in jobs):.1f} s",
        "memory, idle": f"{idle:.2f} GB",
        "memory, peak": f"{peak.result():.2f} GB",
    }
    harness.print_table(["", f"{args.mode}, {len(large) / 1e6:.1f} MB each"], figures.items())


if __name__ == "__main__":
    harness.choose(choosing, serving, huge)
