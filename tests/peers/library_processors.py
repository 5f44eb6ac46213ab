"""Runs under PEER_PYTHON: saves each family's preprocessing in several forms, into FOLDER.

Beside each goes `expected.npz`, with what the library makes of each image in FOLDER.
"""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import transformers as hf
from PIL import Image

root = Path(sys.argv[1])
images = {file.stem: Image.open(file) for file in root.glob("*.png")}


def record(folder, prepare):
    found = {name: np.asarray(prepare(image)).transpose(1, 2, 0) for name, image in images.items()}
    # SigLIP's keeps the aspect ratio if its size is one number, and its model then takes no others.
    if len({x.shape for x in found.values()}) > 1:
        found = {name: x for name, x in found.items() if x.shape[0] == x.shape[1]}
    np.savez(folder / "expected.npz", **found)


def save(name, kind, files):
    (folder := root / name).mkdir()
    for file, content in (files | {"config.json": {"model_type": kind}}).items():
        (folder / file).write_text(json.dumps(content))
    backend = "torchvision" if kind == "dinov3_vit" else "pil"  # DINOv3 has no other.
    processor = hf.AutoImageProcessor.from_pretrained(folder, backend=backend)
    record(folder, lambda image: processor(image).pixel_values[0])
    return processor


for kind, name in {
    "vit": "ViT",
    "vit_mae": "ViT",
    "deit": "DeiT",
    "dinov2": "Bit",
    "dinov2_with_registers": "Bit",
    "dinov3_vit": "DINOv3ViT",
    "clip": "CLIP",
    "siglip": "Siglip",
}.items():
    bare = {"image_processor_type": f"{name}ImageProcessor"}
    old = {"feature_extractor_type": f"{name}FeatureExtractor", "size": 255, "crop_size": 224}
    forms = {"bare": bare, "old": old, "nulls": old | {"do_normalize": None, "pad_size": None}}
    forms["cropped"] = old | {"do_center_crop": True, "size": [256, 256], "do_normalize": False}
    if kind != "dinov2_with_registers":  # The library has no processor of its own for it.
        forms["unnamed"] = {"size": 224}
    for form, options in forms.items():
        processor = save(f"{kind}-{form}", kind, {"preprocessor_config.json": options})
        new = json.loads(processor.to_json_string())
        save(f"{kind}-{form}-new", kind, {"preprocessor_config.json": new})
    both = {"processor_config.json": {"image_processor": old}, "preprocessor_config.json": bare}
    save(f"{kind}-joint", kind, both)

for number, options in enumerate(
    {"input_size": [3, *size], "crop_pct": fraction, "crop_mode": mode}
    for size in ((32, 32), (48, 32), (224, 224))
    for fraction in (0.875, 0.9, 0.95, 1.0)
    for mode in ("center", "squash")
):
    (folder := root / f"timm-{number}").mkdir()
    (folder / "config.json").write_text(json.dumps(options))
    record(folder, timm.data.create_transform(**timm.data.resolve_data_config(None, options)))
