"""The keys that say how to read a source's columns, and to find its masks."""

import dataclasses

NONE = "none"  # As a key's value, it says that the source has no such column.
FOLDER = "folder"  # As a key's value, it stands for the folder that holds each image.


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """The config's `data` keys of the same names. Other commands have a flag for each."""

    path_column: str = ""
    label_column: str = ""
    split_column: str = ""
    tag_separator: str = ""
    minus_one: str = ""
    group: str = "auto"
    images: str = ""
    masks: str = ""
