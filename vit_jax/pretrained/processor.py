"""How the transformers library prepares an image, from the file that it saves beside a model."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, say
from vit_jax.workdir.metadata import read_json

# A processor for images saves the first file, and one for both images and text the second.
FILES = ("preprocessor_config.json", "processor_config.json")

# What each of the library's processors takes for a key that its file leaves out.
_VIT: dict[str, Any] = {
    "default_to_square": True,  # Otherwise a `size` of one number is the shorter side.
    "do_center_crop": False,
    "crop_fraction": 1.0,  # Not a key of the library's: its default crop over its default size.
    "resample": Image.Resampling.BILINEAR,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_BICUBIC = _VIT | {"resample": Image.Resampling.BICUBIC}
_CLIP = _BICUBIC | {
    "default_to_square": False,
    "do_center_crop": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_PROCESSORS = {
    "ViT": _VIT,
    "DeiT": _BICUBIC | {"do_center_crop": True, "crop_fraction": 224 / 256},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "Siglip": _BICUBIC | {"default_to_square": False},
    "DINOv3ViT": _VIT | _IMAGENET,
}
# Each family's processor, and where the family's published weights depart from its defaults.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "vit": ("ViT", {}),
    "vit_mae": ("ViT", _IMAGENET),
    "deit": ("DeiT", _IMAGENET),
    "dinov2": ("Bit", _IMAGENET | {"crop_fraction": 224 / 256}),
    "dinov2_with_registers": ("Bit", _IMAGENET | {"crop_fraction": 224 / 256}),
    "dinov3_vit": ("DINOv3ViT", {}),
    "clip": ("CLIP", {}),
    "siglip": ("Siglip", {}),
}


def read_preprocessing(
    folder: Path, kind: str, size: tuple[int, int], origin: str
) -> Preprocessing:
    """Reads a model's processor. `kind` is the config's `model_type`, `size` its `image_size`."""
    usual, published = _FAMILIES[kind]
    saved = saved_options(folder)
    named = saved.get("image_processor_type") or saved.get("feature_extractor_type") or usual
    name = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", named)
    if name not in _PROCESSORS:
        raise _refusal(origin, f"is a {named}, and we know only {', '.join(_PROCESSORS)}")
    options = _PROCESSORS[name] | (saved or published)
    crop, resize, crop_fraction = _geometry(options, size, kind.startswith("dino"), origin)

    # Their (pixels * factor - mean) / std is our (pixels / 255 - mean / gain) / (std / gain).
    factor = options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1
    gain = 255 * factor
    normalizes = options.get("do_normalize", True)
    mean = options["image_mean"] if normalizes else 0.0
    std = options["image_std"] if normalizes else 1.0
    preprocessing = Preprocessing(
        crop,
        resize,
        crop_fraction,
        interpolation=Image.Resampling(options["resample"]).name.lower(),
        mean=tuple((np.broadcast_to(mean, 3) / gain).tolist()),
        std=tuple((np.broadcast_to(std, 3) / gain).tolist()),
    )
    if not saved:
        say(
            f"Note: {origin} has no {FILES[0]}, so it gets the usual preprocessing of {kind}: "
            f"{resize} to {crop[0]}x{crop[1]}, with mean {mean} and standard deviation {std}."
        )
    return preprocessing


def saved_options(folder: Path) -> dict[str, Any]:
    """Returns the saved options. As in the library, a null `do_*` turns its step off."""

    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).is_file() else {}

    alone = read(FILES[0])
    joint = read(FILES[1])
    options = joint.get("image_processor") or alone
    return {key: x for key, x in options.items() if x is not None or key.startswith("do_")}


def _geometry(
    options: dict[str, Any], size: tuple[int, int], takes_any_size: bool, origin: str
) -> tuple[tuple[int, int], str, float]:
    """Returns the `size`, `resize` and `crop_fraction` that do what the processor does."""
    if takes_any_size:  # DINOv2's config gives the size of its last training stage, 518.
        size = (min(size[0], 224), min(size[1], 224))
    usual = [int(side / options["crop_fraction"]) for side in size]
    given = options.get("size", usual[0] if size[0] == size[1] else usual)
    if options.get("use_square_size"):
        given = usual
    cropped = options["do_center_crop"]
    keeps_aspect = not options["default_to_square"] and (cropped or takes_any_size)
    if isinstance(given, int) and keeps_aspect:
        given = {"shortest_edge": given}
    keys = {key for key in given if given[key]} if isinstance(given, dict) else {"height", "width"}
    if keys not in ({"shortest_edge"}, {"height", "width"}):
        raise _refusal(origin, f"resizes to {given}")
    if options.get("do_pad") and options.get("pad_size"):
        raise _refusal(origin, f"pads to {options['pad_size']}")

    by_short_side = "shortest_edge" in keys
    resized = sides(given["shortest_edge"] if by_short_side else given)
    if not options.get("do_resize", True):
        if cropped or takes_any_size:
            raise _refusal(origin, "does not resize images")
        # This model takes one size only, so the library has no answer for other images to match.
        return size, "squash", 1.0
    if by_short_side and not cropped and takes_any_size:
        raise _refusal(origin, "keeps each image's aspect ratio, and does not crop")

    crop = resized
    if cropped or (by_short_side and resized != size):
        crop = sides(options.get("crop_size", list(map(min, size, resized))))
    fraction = min(crop[0] / resized[0], crop[1] / resized[1])
    has_one_aspect = tuple(int(side / fraction + 1e-6) for side in crop) == resized
    if fraction > 1 or not has_one_aspect:
        raise _refusal(origin, f"resizes to {given} and then crops to {crop[0]}x{crop[1]}")
    return crop, "crop" if by_short_side else "squash", fraction


def _refusal(origin: str, what: str) -> InputError:
    return InputError(
        f"We cannot reproduce the image processor of {origin}: it {what}. In a copy of the model's "
        f"folder, edit {FILES[0]} so that a known processor resizes to a fixed size, and at most "
        "crops the centre to the same aspect ratio."
    )


def sides(size: Any) -> tuple[int, int]:
    """Returns (rows, columns) from any of the ways in which a config gives a size."""
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def in_whole_patches(fit: Preprocessing, patch_size: int) -> Preprocessing:
    """Trims the size to whole patches, as PyTorch does: 384 pixels lose 6 in patches of 14."""
    rows, columns = fit.size
    trim = (rows % patch_size, columns % patch_size)
    return dataclasses.replace(fit, size=(rows - trim[0], columns - trim[1]), trim=trim)
