"""The PyTorch peer: a ViT as a PyTorch user would write it. It needs torch, NumPy and Pillow.

    torch_peer.py speed --mode eager|bf16|compile|compile-bf16 [--size mini|S|B] [--device cuda]
    torch_peer.py infer --mode ...
    torch_peer.py load --file IMAGES_FOLDER --workers N
    torch_peer.py matmul
    torch_peer.py logits --file WEIGHTS_AND_IMAGES.npz

`speed` times whole optimiser steps on one resident batch, and `infer` forward passes at the best of
three batch sizes. Each reports its median step, as a JSON line. The bf16 modes are about 15 times
slower on a CPU without bf16 instructions.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

# Image size, patch size, width, depth, heads.
SIZES = {"mini": (32, 4, 128, 4, 4), "S": (224, 16, 384, 12, 6), "B": (224, 16, 768, 12, 12)}


class ViT(nn.Module):
    def __init__(self, image: int, patch: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.cls = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (image // patch) ** 2 + 1, width))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(depth))
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls.expand(len(tokens), -1, -1), tokens], dim=1)
        return self.head(self.norm(self.blocks(tokens + self.positions)[:, 0]))


def median_seconds(work: Callable[[], object], repeats: int, device: str = "cpu") -> float:
    # A GPU is timed over runs of steps, so that waiting for it does not stall the next launch.
    together = 1 if device == "cpu" else 10
    seconds = []
    for _ in range(5 + repeats):
        start = time.perf_counter()
        for _ in range(together):
            work()
        if device != "cpu":
            torch.cuda.synchronize()
        seconds.append((time.perf_counter() - start) / together)
    return statistics.median(seconds[5:])


def images_per_second(args: argparse.Namespace, batch: int) -> float:
    model = ViT(*SIZES[args.size]).to(args.device).train(args.job == "speed")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0.05, fused=True)
    compiled = torch.compile(model, dynamic=False) if "compile" in args.mode else model
    side = SIZES[args.size][0]
    images = torch.randn(batch, 3, side, side, device=args.device)
    labels = torch.randint(10, (batch,), device=args.device)

    def forward() -> torch.Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled="bf16" in args.mode):
            return compiled(images)

    def step() -> None:
        logits = forward()
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.float(), labels).backward()
        optimizer.step()

    work = step if args.job == "speed" else torch.inference_mode()(forward)
    return batch / median_seconds(work, args.steps, args.device)


def logits(file: str) -> list[list[float]]:
    """Of the file's "images", under the rest of its arrays as the state dict."""
    arrays = {name: torch.tensor(array) for name, array in np.load(file).items()}
    images = arrays.pop("images")
    model = ViT(*SIZES["mini"])
    model.load_state_dict(arrays)
    return model(images).tolist()


class RandomCrops(torch.utils.data.Dataset):
    """JPEG files, cropped to 224 pixels in the steps of torchvision's `RandomResizedCrop`."""

    def __init__(self, folder: str, count: int) -> None:
        self.files = sorted(Path(folder).rglob("*.jpg"))
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        image = Image.open(self.files[row % len(self.files)]).convert("RGB")
        for _ in range(10):
            area = image.width * image.height * random.uniform(0.08, 1)
            aspect = (4 / 3) ** random.uniform(-1, 1)
            width = round((area * aspect) ** 0.5)
            height = round((area / aspect) ** 0.5)
            if width <= image.width and height <= image.height:
                left = random.randint(0, image.width - width)
                top = random.randint(0, image.height - height)
                image = image.crop((left, top, left + width, top + height))
                break
        pixels = np.array(image.resize((224, 224), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels), row % 10


def loading_rate(args: argparse.Namespace) -> float:
    """Times a second epoch, by which the workers are running."""
    data = RandomCrops(args.file, args.batch * args.steps)
    options = {"shuffle": True, "num_workers": args.workers, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(data, args.batch, **options)
    for _ in range(2):
        started = time.perf_counter()
        count = sum(len(pixels) for pixels, _ in loader)
    return count / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["speed", "infer", "load", "matmul", "logits"])
    modes = ["eager", "bf16", "compile", "compile-bf16"]
    parser.add_argument("--mode", default="eager", choices=modes)
    parser.add_argument("--size", default="mini", choices=SIZES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--file")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.job == "logits":
        result = {"logits": logits(args.file)}
    elif args.job == "load":
        result = {"images_per_second": loading_rate(args)}
    elif args.job == "matmul":
        a = torch.randn(2048, 2048)
        result = {"flops_per_second": 2 * 2048**3 / median_seconds(lambda: a @ a, 10)}
    else:
        batches = [args.batch] if args.job == "speed" else [16, 32, 128]
        result = {"images_per_second": max(images_per_second(args, size) for size in batches)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
