"""All the GPU checks in one command. It needs neither TensorFlow nor TFDS.

    python -m benchmarks.gpu [PART ...] --peer-python=PYTHON

tests        the tests of the models and their kernels, with cuDNN's attention
training     Mini-ViT, ViT-S/16 and ViT-B/16 beside PyTorch, and each checkpoint on the CPU
loader       `imagenet_vit_s16` on photographs from parquet, with the loader that feeds it
determinism  two runs with one seed, under XLA's flag for determinism
pretrained   DINOv2-S beside transformers: LoRA, features in both precisions, and a step at 518 px

The peer's Python needs torch, transformers and peft. Only the last part needs the hub, or DINOv2-S
in its cache. `--rehearse` runs the parts at toy sizes on a CPU, to check this script. Its rates
mean nothing.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmarks import harness, scale


class Job(NamedTuple):
    side: int
    batch: int
    epochs: int  # Over 5,120 images.
    aim: str  # The images a second that we hope for on one H100.


JOBS = {
    "mini": Job(32, 128, 50, ""),
    "S": Job(224, 256, 15, "9,000"),
    "B": Job(224, 256, 10, "3,500"),
}
IN_BFLOAT16 = {
    "train.precision": "bfloat16",
    "train.eval_every_epochs": 0,
    "train.checkpoint_every": 10**6,
    "runtime.devices": 1,
    "runtime.stream": "never",
    "runtime.tensorboard": False,
}
# For each of `peers.ROWS`: the images in one timing, and how many the peer may take at once.
BATCHES = {
    "lora": (32, (32,)),
    "float32": (1024, (64, 256)),
    "bfloat16": (1024, (64, 256)),
    "518": (8, (8,)),
}


def peer_modes(precision: str, args: argparse.Namespace) -> tuple[str, ...]:
    """OpenVINO does not run on an NVIDIA GPU, so the peer is always PyTorch."""
    modes = ("bf16", "compile-bf16") if precision == "bfloat16" else ("eager", "compile")
    return modes[:1] if args.rehearse else modes


def noise(scratch: Path, args: argparse.Namespace) -> dict[str, object]:
    """Returns the keys for training in bfloat16 on a folder of noise."""
    folder = harness.noise_folder(scratch / "noise", 40 if args.rehearse else 5_140, 32)
    return IN_BFLOAT16 | {"data.source": folder}


def tests(scratch: Path, args: argparse.Namespace) -> None:
    files = [
        "tests/models/test_attention.py",
        "tests/runtime/kernels/test_table.py",
        "tests/runtime/kernels/test_gpu.py",
    ]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *files], cwd=harness.ROOT, check=True)


def training(scratch: Path, args: argparse.Namespace) -> None:
    common = noise(scratch, args)
    rows = []
    for size, job in JOBS.items():
        keys = common | {"model.size": size}
        if args.rehearse:
            job = job._replace(side=32, batch=2, epochs=1)
            keys["model.depth"] = 1
        keys["data.image_size"] = job.side
        keys["train.batch_size"] = job.batch
        keys["train.epochs"] = job.epochs
        ours = harness.train("mini_vit", keys, scratch / size).output
        evaluate = (*harness.MAIN, "evaluate", scratch / size, "--json")
        on_cpu = harness.run(*evaluate, JAX_PLATFORMS="cpu").output

        flags = ["--size", size, "--batch", job.batch, "--device", args.device]
        flags += ["--steps", 1 if args.rehearse else 10]
        outcomes = [
            harness.peer(args.peer_python, "speed", "--mode", mode, *flags)
            for mode in peer_modes("bfloat16", args)
        ]
        peer_rate = max(outcome.output["images_per_second"] for outcome in outcomes)
        rate = ours["images_per_second"]
        rates = [f"{rate:,.0f}", job.aim, f"{peer_rate:,.0f}", f"{rate / peer_rate:.2f}"]
        rows.append([size, *rates, f"{ours['test_loss']:.4f}", f"{on_cpu['loss']:.4f}"])
    header = ["model", "our images/s", "the aim on an H100", "PyTorch's best mode", "ratio"]
    harness.print_table([*header, "test loss", "test loss on the CPU"], rows)


def loader(scratch: Path, args: argparse.Namespace) -> None:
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
    keys |= scale.SMALL_VIT | {"train.batch_size": 4, "train.steps": 2} if args.rehearse else {}
    rate = harness.train("imagenet_vit_s16", keys).output["images_per_second"]
    print(f"imagenet_vit_s16, from parquet: {rate:,.0f} images/s\n")


def determinism(scratch: Path, args: argparse.Namespace) -> None:
    keys = noise(scratch, args) | {"train.epochs": 1}
    keys |= scale.SMALL_VIT if args.rehearse else {}
    flag = "--xla_gpu_deterministic_ops=true"
    runs = [harness.train("mini_vit", keys, XLA_FLAGS=flag) for _ in range(2)]
    print("Test losses of two deterministic runs:", *(run.output["test_loss"] for run in runs))


def pretrained(scratch: Path, args: argparse.Namespace) -> None:
    """Starts JAX in this process, which then keeps the GPU. So this part comes last."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The peer needs memory at the same time.
    os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"  # JAX's float32 is TF32 too.
    from benchmarks import peers
    from benchmarks.pretrained import DINO

    for name, row in peers.ROWS.items():
        modes = peer_modes(row.precision, args)
        images, batches = (2, (2,)) if args.rehearse else BATCHES[name]
        row = dataclasses.replace(
            row,
            side=28 if args.rehearse else row.side,
            images=images,
            peer_modes=" ".join(f"{mode}:{batch}" for mode in modes for batch in batches),
        )
        with peers.transformers_peer(args.peer_python, DINO, args.device) as rate:
            peers.race(name, {"ours": row.ours()}, row.theirs(rate), 1 if args.rehearse else 21)


PARTS = {part.__name__: part for part in (tests, training, loader, determinism, pretrained)}


def main() -> None:
    parser = harness.parser_with_peer(__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"There is no part {unknown.pop()}. The parts are {', '.join(PARTS)}.")
    args.device = "cpu" if args.rehearse else "cuda"
    os.environ["JAX_PLATFORMS"] = args.device  # JAX then fails without a GPU, and uses no CPU.
    with tempfile.TemporaryDirectory() as scratch:
        for name, part in PARTS.items():
            if name in args.parts:
                part(Path(scratch), args)


if __name__ == "__main__":
    main()
