"""The folder that `predict --out` fills with masks.

No file is ever replaced, since it may be a mask that took someone days to draw. Each file that is
written has a mark of its model and its image, so the same command can finish an interrupted one.
"""

import collections
import contextlib
import io
import os
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from vit_jax.cache import checksum, digest, file_checksums
from vit_jax.data.bands import AnyImage
from vit_jax.data.decoding import as_unreadable, read_image
from vit_jax.files import local_path, write_whole
from vit_jax.inference.inputs import at_own_size
from vit_jax.messages import InputError, UnreadableImage, cannot_write, listed, say
from vit_jax.outputs import output_mark
from vit_jax.segmentation.drawing import class_colours, mask_image, overlay
from vit_jax.segmentation.maps import geotiff_of, has_georeference
from vit_jax.segmentation.masks_of_images import is_far_larger
from vit_jax.segmentation.model import SegmentationModel

_MARK_WITHIN_BYTES = 2**16  # Each format has the mark before its pixels.


class MaskFolder:
    def __init__(self, model: SegmentationModel, out: str, with_overlays: bool) -> None:
        self._model = model
        self._folder = local_path(out, "--out")
        self._with_overlays = with_overlays
        self._colours = class_colours(model.task)
        self._files: dict[str, dict[str, Path]] = {}  # By image, and by their name in `--json`.
        self._identities: dict[str, str] = {}  # By image: a hash of the model and the image.

    def wrote(self, path: str) -> bool:
        """Says whether a file is a prediction in this folder, and so no image to segment."""
        is_inside = Path(path).resolve().is_relative_to(self._folder.resolve())
        return is_inside and output_mark("predict").encode() in _start_of(path)

    def plan(self, images: dict[str, str]) -> None:
        """Names the files of these images, each given with the argument that named it.

        Raises if a name is taken by anything but this model's prediction for the same image.
        """
        model = self._model
        of_model = digest(checksum(dict(model.weights)), model.precision, model.preprocessing)
        for path, of_image in zip(images, file_checksums(list(images)).tolist(), strict=True):
            self._files[path] = self._files_for(path, os.path.expanduser(images[path]))
            self._identities[path] = digest(of_model, of_image)

        files = [(path, file) for path, each in self._files.items() for file in each.values()]
        counts = collections.Counter(str(file).casefold() for _, file in files)
        if twice := sorted({file for _, file in files if counts[str(file).casefold()] > 1}):
            raise InputError(
                "The masks of several images would be written to each of these files. Rename the "
                f"images:{listed(twice, 5)}"
            )
        existing = [(path, file) for path, file in files if os.path.lexists(file)]
        if taken := [file for path, file in existing if not self._is_prediction_for(path, file)]:
            raise InputError(
                "These files exist already, and did not come from the same model, flags and "
                f"images. Choose another --out:{listed(taken, 5)}"
            )
        if done := sum(map(self.has_mask, images)):
            say(f"Keeping the masks that {done:,} of the {len(images):,} image(s) have already.")

    def has_mask(self, path: str) -> bool:
        return self._files[path]["mask"].exists()

    def read_mask(self, path: str) -> np.ndarray:
        file = self._files[path]["mask"]
        try:
            with as_unreadable(), Image.open(file, formats=["PNG"]) as image:
                return np.asarray(image.getchannel(0))
        except UnreadableImage as error:
            raise InputError(f"Cannot read {file}: {error}. Delete it, and run again.") from error

    def write(self, path: str, mask: np.ndarray, image: AnyImage | None) -> dict[str, str]:
        """Writes those of an image's files that are not there yet, and returns all their paths."""
        mark = self._mark(path, is_far_larger(self._model.task, *mask.shape))
        for kind, file in self._files[path].items():
            if os.path.lexists(file):
                continue
            image = image or read_image(path, at_own_size(self._model.preprocessing))
            content = self._encoded(kind, mask, image, mark)
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                write_whole(file, content)
            except OSError as error:
                raise cannot_write(file, error, "--out") from error
        return {kind: str(file) for kind, file in self._files[path].items()}

    def _files_for(self, path: str, argument: str) -> dict[str, Path]:
        top = argument if os.path.isdir(argument) else os.path.dirname(argument) or "."
        stem = Path(os.path.relpath(path, top)).with_suffix("")
        files = {"mask": self._folder / f"{stem}.png"}
        if has_georeference(path):
            files["geotiff"] = self._folder / f"{stem}.tif"
        if self._with_overlays:
            files["overlay"] = self._folder / "overlays" / f"{stem}.jpg"
        return files

    def _mark(self, path: str, is_large: bool) -> str:
        """Returns the mark in an image's files. Only a large image's mask depends on `--large`."""
        identity = digest(self._identities[path], self._model.large if is_large else None)
        return f"{output_mark('predict')} {identity[:32]}"

    def _is_prediction_for(self, path: str, file: Path) -> bool:
        start = _start_of(file)
        return any(self._mark(path, is_large).encode() in start for is_large in (False, True))

    def _encoded(self, kind: str, mask: np.ndarray, image: AnyImage, mark: str) -> bytes:
        if kind == "geotiff":
            return geotiff_of(mask, image, self._colours, mark)
        content = io.BytesIO()
        if kind == "overlay":
            overlay(image, mask, self._colours).save(content, "JPEG", quality=90, comment=mark)
        else:
            text = PngImagePlugin.PngInfo()
            text.add_text("Comment", mark)
            mask_image(mask, self._colours).save(content, "PNG", pnginfo=text)
        return content.getvalue()


def _start_of(path: str | Path) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(_MARK_WITHIN_BYTES)
    return b""
