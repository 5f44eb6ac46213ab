"""An image's label, which says where its mask is. Usually the label is just the mask's path."""

import dataclasses
import io
from typing import BinaryIO, Self

from vit_jax.data.examples import LABEL_SEPARATOR


@dataclasses.dataclass(frozen=True)
class MaskLabel:
    """A run stores and passes labels as text. `text` and `parse` convert between the two."""

    files: tuple[str, ...]  # Several masks of one image are joined.
    key: str = ""  # Which mask of the file: a COCO image's id, or a parquet cell as COLUMN#ROW.
    orientation: int = 1  # The EXIF orientation by which the mask must be turned.
    image: str = ""  # The image's path or parquet cell, if the mask depends on the image.

    @classmethod
    def parse(cls, text: str) -> Self:
        if LABEL_SEPARATOR not in text:
            return cls((text,))
        *files, key, orientation, image = text.split(LABEL_SEPARATOR)
        return cls(tuple(files), key, int(orientation), image)

    def text(self) -> str:
        if self == MaskLabel(self.files[:1]):
            return self.files[0]
        return LABEL_SEPARATOR.join([*self.files, self.key, str(self.orientation), self.image])

    def __str__(self) -> str:
        """Names the mask in a message."""
        return f"{self.files[0]}#{self.key}" if self.key else " + ".join(self.files)

    @property
    def is_polygons(self) -> bool:
        return self.files[0].lower().endswith(".json")

    @property
    def is_in_parquet(self) -> bool:
        return self.files[0].lower().endswith(".parquet")

    def open_mask(self, file: str) -> BinaryIO:
        return self._open_cell(self.key) if self.is_in_parquet else open(file, "rb")

    def open_image(self) -> BinaryIO:
        return self._open_cell(self.image) if self.is_in_parquet else open(self.image, "rb")

    def _open_cell(self, cell: str) -> BinaryIO:
        from vit_jax.datasets.sources.parquet import read_cell

        column, _, row = cell.rpartition("#")
        return io.BytesIO(read_cell(self.files[0], column, int(row)))
