"""ImageNet-1k's classes, from lists that users already have or can fetch."""

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from vit_jax.messages import InputError, say
from vit_jax.pretrained import hub
from vit_jax.pretrained.checkpoint import distinct, numbered_classes
from vit_jax.workdir.metadata import read_json

CLASSES = 1000
NAMED_MODEL = "google/vit-base-patch16-224"  # This model's config lists the class names.
# Lists of the names differ in their spelling. These few show the classes and their order.
_LANDMARKS = {0: "tench", 1: "goldfish", 207: "golden", 340: "zebra", 963: "pizza", 999: "toilet"}


def synsets() -> list[str]:
    """Returns the WordNet ids in class order, from TFDS's file but without importing TFDS."""
    package = importlib.util.find_spec("tensorflow_datasets")
    if not package or not package.origin:
        return []
    file = Path(package.origin).parent / "datasets" / "imagenet2012" / "labels.txt"
    return file.read_text(encoding="utf-8").split() if file.is_file() else []


def class_names(origin: str) -> list[str]:
    """Returns the names of ImageNet-1k's classes, or their synset ids when offline."""
    try:
        labels = read_json(hub.config_file(NAMED_MODEL))["id2label"]
    except InputError:
        say(
            f"Note: the classes keep their ImageNet ids. Their names are in hf:{NAMED_MODEL}, "
            f"which cannot be fetched. Load {origin} once with a connection to see them."
        )
        return synsets() or numbered_classes(CLASSES, origin)
    return distinct([labels[str(number)] for number in range(CLASSES)])


def respelled(labels: list[str], names: Sequence[str]) -> list[str]:
    """If `names` are ImageNet-1k's, labels that are synset ids or class numbers become names."""
    if len(names) != CLASSES or set(labels) <= set(names):
        return labels
    ids = synsets()
    has_landmarks = all(word in names[number].lower() for number, word in _LANDMARKS.items())
    if list(names) != ids and not has_landmarks:
        return labels
    if not ids and any(re.fullmatch(r"n\d{8}", label) for label in labels):
        raise InputError("ImageNet's synset ids are read from tensorflow-datasets. Install it.")
    aliases = dict(zip(ids, names, strict=False)) | {str(n): x for n, x in enumerate(names)}
    return [aliases.get(label, label) for label in labels]
