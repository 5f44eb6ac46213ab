"""From the colours of an embedded ICC profile to sRGB, which is what models are trained on."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Converts from an ICC profile to sRGB. As in a viewer, a damaged profile is ignored."""
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if not isinstance(profile, bytes) or not (transform := _transform(profile, mode)):
        return image
    if not image.has_transparency_data:
        return transform.apply(image.convert(mode))
    image = image.convert("RGBA")
    converted = transform.apply(image.convert(mode))
    converted.putalpha(image.getchannel("A"))
    return converted


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # Threads share the transform.
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    # Most profiles are sRGB under another name. Leaving those out keeps the pixels exact.
    levels = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * 51
    colours = Image.fromarray(np.ascontiguousarray(levels)).convert(mode)
    moved = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(moved).max() > 1 else None
