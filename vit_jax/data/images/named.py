"""The pictures that a command's PATH arguments name."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from vit_jax.data.images.finding import PassedOver, find_pictures
from vit_jax.messages import listed, say


def named_pictures(paths: Iterable[str | Path]) -> Iterator[tuple[str, str]]:
    """Each file with "", and each folder that gives none with the reason."""
    for path in map(os.path.expanduser, paths):
        left = PassedOver()
        files = list(find_pictures(path, passed_over=left)) if os.path.isdir(path) else [path]
        if left.files:
            say(
                f"Passed over {len(left.files):,} file(s) without a picture's extension. To read "
                f"one all the same, name it:{listed(left.files, 5)}"
            )
        if not files and not left.folders:
            left.folders[path] = "this folder has no pictures"
        yield from ((file, "") for file in files)
        yield from left.folders.items()
