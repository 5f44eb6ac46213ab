"""What it costs to avoid jaxlib 0.10.2's faulty reductions: by a flag, or by another version.

    pip install --no-deps --target /tmp/jax-0.10.1 jax==0.10.1 jaxlib==0.10.1
    pip install --no-deps --target /tmp/jax-0.10.2 jax==0.10.2 jaxlib==0.10.2
    python -m benchmarks.jax_versions /tmp/jax-0.10.2 /tmp/jax-0.10.1

Each variant is a process with a compiled step, and they take turns. The measure is CPU time, which
other work on the machine disturbs less than it does wall time.
"""

import os
import statistics
import subprocess
import sys
import time

from benchmarks import harness

FLAG = "--xla_cpu_experimental_ynn_fusion_type=-reduce"
ROUNDS = 7
STEPS_PER_ROUND = 2


def take_turns(config: str) -> None:
    """For each line of input, runs a round of steps and prints a step's CPU seconds."""
    from benchmarks.steps import Run
    from vit_jax import load_config
    from vit_jax.runtime.startup import keep_freed_memory
    from vit_jax.training.build import prepare

    experiment = prepare(load_config(config, {"data.source": "digits", "data.train_limit": 1280}))
    keep_freed_memory()
    run = Run(experiment)
    for _ in sys.stdin:
        started = time.process_time()
        for _ in range(STEPS_PER_ROUND):
            run.step()
        print((time.process_time() - started) / STEPS_PER_ROUND, flush=True)


def race(config: str, environments: list[dict[str, str]]) -> list[float]:
    """Returns the median CPU seconds of a step in each environment."""
    script = f"from benchmarks.jax_versions import take_turns; take_turns({config!r})"
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )
        for environment in environments
    ]

    def one_round(worker: subprocess.Popen) -> float:
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    for worker in workers:  # The first round waits for the compiler, and does not count.
        one_round(worker)
    rounds = [[one_round(worker) for worker in workers] for _ in range(ROUNDS)]
    for worker in workers:
        worker.communicate()
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def main(faulty_jax: str, other_jax: str) -> None:
    variants = {
        faulty_jax: {"PYTHONPATH": faulty_jax},
        "with the flag": {"PYTHONPATH": faulty_jax, "XLA_FLAGS": FLAG},
        other_jax: {"PYTHONPATH": other_jax},
    }
    rows = []
    for config in ("mini_vit", "hybrid"):
        seconds = race(config, list(variants.values()))
        rows.append([config, *(f"{x:.3f} s ({x / seconds[0] - 1:+.0%})" for x in seconds)])
    harness.print_table(["config", *variants], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
