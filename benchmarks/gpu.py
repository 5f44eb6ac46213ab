"""All the GPU checks in one command, offline. It needs neither TensorFlow nor TFDS.

    python -m benchmarks.gpu --peer-python=PYTHON_WITH_TORCH

1. The tests of the models and their fast layers, cuDNN attention among them.
2. Mini-ViT and ViT-S/16 at 224 px, in bf16, beside `torch.compile`.
3. `imagenet_vit_s16` on photographs from parquet, with the loader that feeds it.
4. The GPU's checkpoint, restored on the CPU.
5. Two runs with one seed under XLA's determinism flag.

`--rehearse` runs the same steps at toy sizes on a CPU, to check this script.
Its rates mean nothing.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks import harness, scale

# The model, its image size, the batch size and the epochs over 5,120 images.
JOBS = [("mini", 32, 128, 50), ("S", 224, 256, 15)]
REHEARSAL = [("mini", 32, 4, 1)]


def main() -> None:
    parser = harness.parser_with_peer(__doc__)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    platform = "cpu" if args.rehearse else "cuda"
    tests = ["tests/models/test_attention.py", "tests/runtime/kernels/test_table.py"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], cwd=harness.ROOT, check=True)

    with tempfile.TemporaryDirectory() as scratch:
        data = harness.noise_folder(Path(scratch, "data"), 40 if args.rehearse else 5_140, 32)
        common = {
            "data.source": data,
            "train.precision": "bfloat16",
            "train.eval_every_epochs": 0,
            "train.checkpoint_every": 10**6,
            "runtime.devices": 1,
            "runtime.stream": "never",
            "runtime.tensorboard": False,
        }
        rows = []
        for size, side, batch, epochs in REHEARSAL if args.rehearse else JOBS:
            job = {"model.size": size, "data.image_size": side, "train.batch_size": batch}
            workdir = Path(scratch, size)
            job |= common | {"train.epochs": epochs}
            ours = harness.train("mini_vit", job, workdir, JAX_PLATFORMS=platform).output
            peer = harness.peer(
                args.peer_python,
                *("speed", "--size", size, "--batch", batch, "--device", platform, "--steps", 10),
                *("--mode", "bf16" if args.rehearse else "compile-bf16"),
            ).output
            on_cpu = harness.run(*harness.MAIN, "evaluate", workdir, "--json", JAX_PLATFORMS="cpu")
            rate = ours["images_per_second"]
            peer_rate = peer["images_per_second"]
            losses = f"{ours['test_loss']:.4f}, {on_cpu.output['loss']:.4f}"
            rows.append(
                [size, f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.2f}", losses]
            )
        header = [
            "model",
            "our images/s",
            "torch.compile",
            "ratio",
            "test loss there, and on the CPU",
        ]
        harness.print_table(header, rows)

        whole_pipeline(Path(scratch), platform, rehearse=args.rehearse)

        exact = {"JAX_PLATFORMS": platform, "XLA_FLAGS": "--xla_gpu_deterministic_ops=true"}
        twice = [harness.train("mini_vit", common | {"train.epochs": 1}, **exact) for _ in range(2)]
        print("Test losses of two deterministic runs:", *(run.output["test_loss"] for run in twice))


def whole_pipeline(scratch: Path, platform: str, *, rehearse: bool) -> None:
    """Uses the two photographs that come with scikit-learn, at ImageNet's usual size."""
    from sklearn.datasets import load_sample_images

    (scratch / "photos").mkdir()
    for number, pixels in enumerate(load_sample_images().images):
        Image.fromarray(pixels).resize((500, 375)).save(
            scratch / f"photos/{number}.jpg", quality=95
        )
    source = scale.photographs_in_parquet(scratch / "photos", scratch / "shards", 8192)
    keys = scale.QUIET | {"data.source": source, "data.scan": "never", "data.hold_out": False}
    keys |= {"data.val_fraction": 0, "runtime.devices": 1, "train.checkpoint_every": 200}
    keys |= {"train.batch_size": 256, "train.steps": 600}
    keys |= scale.SMALL_VIT | {"train.batch_size": 4, "train.steps": 2} if rehearse else {}
    rate = harness.train("imagenet_vit_s16", keys, JAX_PLATFORMS=platform).output[
        "images_per_second"
    ]
    print(f"imagenet_vit_s16, from parquet: {rate:,.0f} images/s\n")


if __name__ == "__main__":
    main()
