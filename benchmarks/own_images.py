"""Classifiers of one's own images: accuracy, calibration, time and memory of whole commands.

    python -m benchmarks.own_images classify FOLDER [KEY=VALUE ...]
    python -m benchmarks.own_images finetune FOLDER seed=1 --warm

The caches are empty unless --warm is given. The scores are those of `evaluate`, in float32.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import harness


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config")
    parser.add_argument("source")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--warm", action="store_true", help="use the usual cache")
    parser.add_argument("--workdir", type=Path, help="keep the run here")
    arguments = parser.parse_args()

    keys: dict[str, object] = {"data.source": arguments.source}
    keys |= dict(key.split("=", 1) for key in arguments.keys)
    with tempfile.TemporaryDirectory() as scratch:
        workdir = arguments.workdir or Path(scratch, "run")
        cache = {} if arguments.warm else {"ANNOTATED_VIT_CACHE": os.path.join(scratch, "cache")}
        run = harness.train(arguments.config, keys, workdir, **cache)
        scores = harness.run(*harness.MAIN, "evaluate", workdir, "--json", **cache).output
    row = {
        "config": arguments.config,
        "model": run.output.get("features", "fine-tuned"),
        "split": scores["split"],
        "accuracy": f"{scores['accuracy']:.2%}",
        "balanced": f"{scores['balanced_accuracy']:.2%}",
        "calibration error": f"{scores['calibration_error']:.3f}",
        "time": f"{run.seconds:,.0f} s",
        "peak memory": f"{run.peak_gb:.2f} GB",
    }
    print(harness.machine(), end="\n\n")
    harness.print_table(list(row), [list(row.values())])


if __name__ == "__main__":
    main()
