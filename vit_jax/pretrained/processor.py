"""How the transformers library prepares a picture, from the file that it saves beside a model."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.messages import say
from vit_jax.workdir.metadata import read_json

# The second is what a processor for both pictures and text saves.
FILES = ("preprocessor_config.json", "processor_config.json")


def read_preprocessing(folder: Path, size: tuple[int, int], origin: str) -> Preprocessing:
    saved = (read_json(folder / name) for name in FILES if (folder / name).is_file())
    options = next(saved, {})
    if not (options := options.get("image_processor", options)):
        say(f"Warning: {origin} has no {FILES[0]}. Assuming ViT's: squashed, and from -1 to 1.")
    resized: Any = options.get("size") or size
    by_short_side = isinstance(resized, dict) and "shortest_edge" in resized
    resized = sides(resized["shortest_edge"] if by_short_side else resized)
    cropped = options.get("do_center_crop", "crop_size" in options)
    size = sides(options["crop_size"]) if cropped else resized

    # Their (pixels * factor - mean) / std is our (pixels / 255 - mean / gain) / (std / gain).
    gain = 255 * (options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1)
    mean, std = options.get("image_mean", 0.5), options.get("image_std", 0.5)
    mean, std = (mean, std) if options.get("do_normalize", True) else (0.0, 1.0)
    return Preprocessing(
        size,
        resize="crop" if by_short_side else "squash",
        crop_fraction=min(size[0] / resized[0], 1.0),
        interpolation=Image.Resampling(options.get("resample", 2)).name.lower(),
        mean=tuple((np.broadcast_to(mean, 3) / gain).tolist()),
        std=tuple((np.broadcast_to(std, 3) / gain).tolist()),
    )


def sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
