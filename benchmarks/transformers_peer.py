"""A hub model in the transformers library, for `pretrained.py` and `peers.py` to compare with.

transformers_peer.py outputs NAME IMAGES_FOLDER OUT.npz
transformers_peer.py features NAME IMAGES_FOLDER OUT.npz
transformers_peer.py speed NAME cpu|cuda
"""

import functools
import io
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image, ImageCms


class Work(NamedTuple):
    job: str  # "features", or a training step: "lora", or "step" for every weight.
    side: int
    images: int
    batch: int  # So many of the images are taken at a time.
    mode: str  # eager, compile, openvino or openvino-streams. With bf16 in it, it rounds.


class Features(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels).last_hidden_state.mean(dim=1)


def in_openvino(name: str, work: Work, pixels: torch.Tensor) -> Callable[[], None]:
    """With streams, each core takes a batch of its own."""
    import openvino

    graph = openvino.convert_model(Features(name).eval(), example_input=pixels, input=pixels.shape)
    hints = {
        "INFERENCE_PRECISION_HINT": "bf16" if "bf16" in work.mode else "f32",
        "PERFORMANCE_HINT": "THROUGHPUT" if "streams" in work.mode else "LATENCY",
    }
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(graph, "CPU", hints))

    def run() -> None:
        for _ in range(work.images // work.batch):
            queue.start_async(pixels.numpy())
        queue.wait_all()

    return run


def in_torch(name: str, work: Work, pixels: torch.Tensor) -> Callable[[], None]:
    is_training = work.job != "features"
    model = Features(name)
    if work.job == "lora":
        import peft

        dense = [path for path, x in model.named_modules() if isinstance(x, torch.nn.Linear)]
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=8, target_modules=dense))
    model.to(pixels.device).train(is_training)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-6, fused=True)
    if "compile" in work.mode:  # Freezing packs the weights once.
        model = torch.compile(model, dynamic=False, options={"freezing": not is_training})

    @torch.set_grad_enabled(is_training)
    def run() -> None:
        for _ in range(work.images // work.batch):
            with torch.autocast(pixels.device.type, torch.bfloat16, enabled="bf16" in work.mode):
                features = model(pixels)
            if is_training:
                features.float().square().mean().backward()
        if is_training:
            optimizer.step()
            optimizer.zero_grad()
        if pixels.is_cuda:
            torch.cuda.synchronize()

    return run


def time_on_request(name: str, device: str) -> None:
    """Reads a `Work` from each line of JSON, and prints its images a second. So we take turns."""

    @functools.cache
    def prepared(work: Work) -> Callable[[], None]:
        pixels = torch.randn(work.batch, 3, work.side, work.side, device=device)
        return (in_openvino if "openvino" in work.mode else in_torch)(name, work, pixels)

    for line in sys.stdin:
        work = Work(**json.loads(line))
        run = prepared(work)
        started = time.perf_counter()
        run()
        print(work.images / (time.perf_counter() - started), flush=True)


def in_srgb(file: str) -> Image.Image:
    """We honour an image's colour profile. The library leaves that to its caller."""
    image = Image.open(file).convert("RGB")
    own = image.info.get("icc_profile")
    if not own or "sRGB" in ImageCms.getProfileDescription(io.BytesIO(own)):
        return image
    return ImageCms.profileToProfile(image, io.BytesIO(own), ImageCms.createProfile("sRGB"))


def features(model: torch.nn.Module, name: str, inputs: torch.Tensor, files: list[str]) -> dict:
    """With a text tower, also the probability of each file's name for each image."""
    if not hasattr(model, "text_model"):
        model.config.mask_ratio = 0.0  # For MAE.
        return {"features": model(inputs).last_hidden_state[:, 0]}
    labels = [Path(file).stem.replace("_", " ") for file in files]
    sentences = [f"This is a photo of {label}." for label in labels]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(sentences, padding="max_length", return_tensors="pt").input_ids
    found = model(input_ids=tokens, pixel_values=inputs)
    probs = found.logits_per_image.sigmoid()
    return {"features": found.image_embeds, "labels": labels, "probabilities": probs}


def main() -> None:
    job, name, *paths = sys.argv[1:]
    if job == "speed":
        return time_on_request(name, *paths)
    torch.set_grad_enabled(False)
    has_head = "Classification" in transformers.AutoConfig.from_pretrained(name).architectures[0]
    kind = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    model = kind.from_pretrained(name).eval()
    files = sorted(str(file) for file in Path(paths[0]).rglob("*.[jp][pn]g"))
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    inputs = processor(list(map(in_srgb, files)), return_tensors="pt").pixel_values
    if job == "features":
        outputs = features(model, name, inputs, files)
    else:
        outputs = {"outputs": model(inputs)[0], "exact": model.double()(inputs.double())[0]}
    np.savez(paths[1], files=files, inputs=inputs.permute(0, 2, 3, 1), **outputs)
    print(json.dumps({"version": transformers.__version__}))


if __name__ == "__main__":
    main()
