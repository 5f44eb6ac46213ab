"""How long a segmenter takes on ten masks, with empty caches, and what it then scores."""

import shutil
import sys
import tempfile
from pathlib import Path

import vit_jax
from benchmarks import harness
from vit_jax.config import typed
from vit_jax.datasets.splitting import DataOptions, Needs, split_images

KEYS = {"data.ignore_index": 11}


def few_masks() -> None:
    """python -m benchmarks.segmentation few_masks CAMVID [--score]

    Times the whole command on the ten images of `data.train_limit=10`, with nothing held out, so
    that no scoring is in the time. `--score` then scores that model on the test split.
    """
    camvid = Path(sys.argv[1]).resolve()
    keys = KEYS | {"data.source": str(camvid), "data.train_limit": 10}
    options = typed(DataOptions, vit_jax.load_config("segmentation", keys).data)
    ten = split_images(options, Needs(categorical=False, labels="masks"))["train"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for folder, files in (("images", ten.ids), ("masks", map(ten.label, range(len(ten))))):
            (scratch / "ten" / folder).mkdir(parents=True)
            for file in files:
                shutil.copy(file, scratch / "ten" / folder)
        shutil.copy(camvid / "classes.txt", scratch / "ten")

        keys = KEYS | {"data.source": scratch / "ten", "data.hold_out": False}
        cache = str(scratch / "cache")
        outcome = harness.train("segmentation", keys, scratch / "run", ANNOTATED_VIT_CACHE=cache)
        miou = "not run"
        if "--score" in sys.argv:
            miou = f"{vit_jax.load(scratch / 'run').evaluate(camvid, 'test')['miou']:.1%}"
    row = [harness.machine(), f"{outcome.seconds:.0f}", f"{outcome.peak_gb:.1f}", miou]
    harness.print_table(["machine", "seconds", "peak GB", "test mIoU"], [row])


if __name__ == "__main__":
    harness.choose(few_masks)
