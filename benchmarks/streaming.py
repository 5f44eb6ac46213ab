"""Memory and time of one streamed epoch, with some pictures and with ten times as many.

python -m benchmarks.streaming
"""

import tempfile
from pathlib import Path

from benchmarks import harness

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


def main() -> None:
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


if __name__ == "__main__":
    main()
