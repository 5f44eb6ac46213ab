"""ImageNet-1k's classes, from lists that users already have or can fetch."""

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from vit_jax.messages import InputError, say
from vit_jax.pretrained.checkpoint import distinct, numbered_classes
from vit_jax.workdir.metadata import read_json

CLASSES = 1000
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NAMED_MODEL = "google/vit-base-patch16-224"  # Its config lists the names.
# Lists of the names differ in their spelling. These few show the classes and their order.
_LANDMARKS = {0: "tench", 1: "goldfish", 207: "golden", 340: "zebra", 963: "pizza", 999: "toilet"}


def synsets() -> list[str]:
    """Gives the WordNet ids in the classes' order. It reads TFDS's file without importing TFDS."""
    package = importlib.util.find_spec("tensorflow_datasets")
    if not package or not package.origin:
        return []
    file = Path(package.origin).parent / "datasets" / "imagenet2012" / "labels.txt"
    return file.read_text(encoding="utf-8").split() if file.is_file() else []


def class_names(origin: str) -> list[str]:
    """Gives the names of ImageNet-1k's classes, or their synset ids when offline."""
    from vit_jax.pretrained import hub

    try:
        labels = read_json(hub.config_file(NAMED_MODEL))["id2label"]
    except InputError:
        say(
            f"Note: the classes keep their ImageNet ids. Their names are in hf:{NAMED_MODEL}, "
            f"which is out of reach. Load {origin} once with a connection to see them."
        )
        return synsets() or numbered_classes(CLASSES, origin)
    return distinct([labels[str(number)] for number in range(CLASSES)])


def respelled(labels: list[str], names: Sequence[str]) -> list[str]:
    """If `names` are ImageNet-1k's, labels that are synset ids or class numbers become names."""
    if len(names) != CLASSES or set(labels) <= set(names):
        return labels
    ids = synsets()
    if list(names) != ids and not all(x in names[n].lower() for n, x in _LANDMARKS.items()):
        return labels
    if not ids and any(re.fullmatch(r"n\d{8}", label) for label in labels):
        raise InputError("ImageNet's synset ids are read from tensorflow-datasets. Install it.")
    aliases = dict(zip(ids, names, strict=False)) | {str(n): x for n, x in enumerate(names)}
    return [aliases.get(label, label) for label in labels]
