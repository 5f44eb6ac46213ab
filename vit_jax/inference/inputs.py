"""What `predict` and `embed` accept, turned into images."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.bands import AnyImage
from vit_jax.data.decoding import DecodeOptions, decoded
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.threads import on_all_cores
from vit_jax.inference.huge_images import shrunk_if_huge
from vit_jax.messages import InputError, UnreadableImage


@dataclasses.dataclass(frozen=True)
class FittedImages:
    """Images at a model's size. They are read when asked for, so any number fits in memory."""

    images: list[Any]
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = [self.images[row] for row in rows]
        each = on_all_cores if isinstance(images[0], str | os.PathLike) else map
        return np.stack(list(each(lambda image: fitted(image, self.preprocessing), images)))


def as_batch(images: Any) -> tuple[list[Any], bool]:
    """Returns the images as a list, and whether the caller gave a single one."""
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images], True
    if hasattr(images, "shape"):
        array = np.asarray(images)
        return (list(array), False) if array.ndim == 4 else ([array], True)
    if isinstance(images, Iterable) and not isinstance(images, bytes):
        return list(images), False
    return [images], True


def fitted(image: Any, preprocessing: Preprocessing) -> np.ndarray:
    """Returns one image as pixels of the model's size."""
    reading = DecodeOptions(**preprocessing.reading)
    return preprocessing.fit(_as_image(shrunk_if_huge(image, reading), reading))


def whole(image: Any, preprocessing: Preprocessing) -> AnyImage:
    """Returns one image at its own size."""
    return _as_image(image, at_own_size(preprocessing))


def at_own_size(preprocessing: Preprocessing) -> DecodeOptions:
    return dataclasses.replace(DecodeOptions(**preprocessing.reading), side=0)


def fitted_file(path: str, preprocessing: Preprocessing) -> np.ndarray:
    """Like `fitted`, but raises `UnreadableImage`, for callers that go on to the next file."""
    reading = DecodeOptions(**preprocessing.reading)
    return preprocessing.fit(decoded(shrunk_if_huge(path, reading), reading))


def _as_image(image: Any, reading: DecodeOptions) -> AnyImage:
    try:
        return decoded(image, reading)
    except UnreadableImage as error:
        name = image if isinstance(image, str | os.PathLike) else "this image"
        raise InputError(f"Cannot read {name}: {error}.") from error
