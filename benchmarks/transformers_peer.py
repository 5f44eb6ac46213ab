"""A hub model in the transformers library, for `pretrained.py` to compare with.

transformers_peer.py outputs NAME IMAGES_FOLDER OUT.npz
transformers_peer.py features NAME IMAGES_FOLDER OUT.npz
transformers_peer.py speed NAME
transformers_peer.py long NAME
"""

import io
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageCms


def images_per_second(model: torch.nn.Module, batch: int) -> float:
    pixels = torch.randn(batch, 3, 224, 224)
    started = time.perf_counter()
    for _ in range(8 // batch):
        model(pixels)
    return 8 / (time.perf_counter() - started)


def time_on_request(model: torch.nn.Module) -> None:
    """A line of rates for each line of standard input, so that it can take turns with us."""
    frozen = torch.compile(model, dynamic=False, options={"freezing": True})  # Packs the weights.
    for _ in sys.stdin:
        eager = max(images_per_second(model, size) for size in (1, 8))
        compiled = images_per_second(frozen, 4)
        rates = {"transformers, eager": eager, "transformers, compiled": compiled}
        print(json.dumps(rates), flush=True)


def time_long_on_request(model: torch.nn.Module) -> None:
    """Reads lines of `features|step SIDE MODE BATCH`, and answers with the seconds an image."""
    frozen = torch.compile(model, dynamic=False, options={"freezing": True})
    modes = {"eager": (model, model), "compiled": (frozen, torch.compile(model, dynamic=False))}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    for line in sys.stdin:
        job, side, mode, batch = line.split()
        pixels = torch.randn(int(batch), 3, int(side), int(side))
        started = time.perf_counter()
        with torch.set_grad_enabled(job == "step"):
            features = modes[mode][job == "step"](pixels).pooler_output
            if job == "step":
                features.square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        print((time.perf_counter() - started) / int(batch), flush=True)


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
    torch.set_grad_enabled(False)
    has_head = "Classification" in transformers.AutoConfig.from_pretrained(name).architectures[0]
    kind = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    model = kind.from_pretrained(name).eval()
    if job == "speed":
        return time_on_request(model)
    if job == "long":
        return time_long_on_request(model)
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
