"""From the colours of an embedded ICC profile to sRGB, which is what models are trained on."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """As in a viewer, a profile that is damaged, or is for other channels, changes nothing."""
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if not isinstance(profile, bytes) or not (transform := _transform(profile, mode)):
        return image
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    converted = transform.apply((image.convert("RGBA") if alpha else image).convert(mode))
    if alpha:
        converted.putalpha(alpha)
    return converted


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # Threads share it.
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    # Most profiles are sRGB under another name. Leaving those out keeps the pixels exact.
    levels = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * 51
    probe = Image.fromarray(np.ascontiguousarray(levels)).convert(mode)
    moved = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(moved).max() > 1 else None
