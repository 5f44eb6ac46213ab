"""Leaves out the masks that lie beside their images in class folders, such as `7_mask.png`.

A classifier would otherwise train on them, and be scored on them, as if they were images.
"""

import collections
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from vit_jax.data.decoding import read_image
from vit_jax.data.examples import Source
from vit_jax.datasets.sources.folder import open_folder
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.messages import UnreadableImage, listed, say_once

SAMPLED = 5  # How many files are opened for each pattern of names.
FLAT_FRACTION = 0.85  # At least this fraction of a mask's pixels equal their neighbour.
MAX_MASK_COLOURS = 8  # At most this many colours cover that fraction of a mask.

_MASK = r"masks?|seg|segs|segmentations?|gt|groundtruth|labels?|annotations?|trimaps?"
_MASK_WORD = re.compile(rf"(?<![a-z])(?:{_MASK})(?![a-z])")
_ROLE_WORD = re.compile(rf"(?<![a-z])(?:{_MASK}|images?|imgs?)(?![a-z])")


def open_folder_without_masks(root: Path, kind: str, options: TableOptions) -> Source:
    return without_masks(open_folder(root, loose=kind == "optional"), root)


def without_masks(source: Source, root: Path) -> Source:
    """Drops the masks. A mask is a file that is named after another, and has flat regions."""
    masks: set[str] = set()
    paths = (path for examples in source.values() for path in examples.ids)
    for pairs in _pairs_by_name(root, paths).values():
        if _are_masks(pairs):
            masks |= {mask for mask, _ in pairs}
    if not masks:
        return source
    say_once(
        f"Leaving out {len(masks):,} mask(s) that lie beside their images. To learn them, use "
        f"--config=segmentation:{listed(sorted(masks), 3)}"
    )
    return {
        split: examples.take(np.flatnonzero([path not in masks for path in examples.ids]))
        for split, examples in source.items()
    }


def _pairs_by_name(root: Path, paths: Iterable[str]) -> dict[str, list[tuple[str, str]]]:
    """Pairs each file with the image that it is named after. The pairs are grouped by how."""
    stems = collections.defaultdict(list)  # By the path below the root, without its extension.
    for path in paths:
        stems[os.path.splitext(path.removeprefix(str(root)))[0].lower()].append(path)

    found = collections.defaultdict(list)
    with_word = {stem for stem in stems if _MASK_WORD.search(stem)}
    without_role = {_without_role(x): x for x in stems if with_word and x not in with_word}
    for stem, files in stems.items():
        extension = os.path.splitext(files[0])[1]
        # As in 7.png beside 7.jpg.
        for file, other in zip(files, files[1:] + files[:1], strict=True):
            if file != other:
                found[os.path.splitext(file)[1]].append((file, other))
        # As in 7_lesion.png beside 7.jpg.
        if original := _named_after(stem, stems):
            ending = re.sub(r"\d+", "", stem[len(original) :])
            found[ending + extension] += [(file, stems[original][0]) for file in files]
        # As in mask_7.png beside image_7.jpg, or masks/7.png beside images/7.jpg.
        if stem in with_word and (original := without_role.get(_without_role(stem), "")):
            found["mask"] += [(file, stems[original][0]) for file in files]
    return found


def _without_role(stem: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", _ROLE_WORD.sub("", stem)))


def _named_after(stem: str, stems: dict[str, list[str]]) -> str:
    """Returns the stem that this one adds words to, if there is one."""
    name = stem.rfind(os.sep) + 1
    starts = [stem[: name + gap.start()] for gap in re.finditer(r"[-_. ]+", stem[name:])]
    return next((start for start in starts if start in stems), "")


def _are_masks(pairs: list[tuple[str, str]]) -> bool:
    """Says whether most of a sample of these files look like masks of their images."""
    sample = pairs[:: -(-len(pairs) // SAMPLED)]
    count = 0
    for mask, image in sample:
        is_called_mask = len(_MASK_WORD.findall(mask.lower())) > len(
            _MASK_WORD.findall(image.lower())
        )
        count += _is_flat(mask) and (is_called_mask or not _is_flat(image))
    return 2 * count > len(sample)


def _is_flat(path: str) -> bool:
    """Says whether an image is a few regions of one colour each. JPEG's noise is rounded away."""
    try:
        image = read_image(path)
    except UnreadableImage:
        return False
    pixels = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST), int)
    colours = ((pixels + 8) // 16).reshape(64, 64, -1) @ 17 ** np.arange(len(image.getbands()))
    counts = np.sort(np.unique(colours, return_counts=True)[1])
    has_few_colours = counts[-MAX_MASK_COLOURS:].sum() >= FLAT_FRACTION * colours.size
    return bool(has_few_colours and np.mean(colours[:, 1:] == colours[:, :-1]) >= FLAT_FRACTION)
