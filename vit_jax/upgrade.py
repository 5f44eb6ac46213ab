"""Brings what formats 1 to 3 stored up to date, as it is read. Nothing else knows those formats.

Reading changes no file. A run that trains on is written in today's format from then on.
"""

import contextlib
import dataclasses
import functools
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from vit_jax.cache import digest, recall, remember
from vit_jax.config.keys import nest, typed
from vit_jax.data import decoding
from vit_jax.data.examples import SPLIT_NAMES, UNSPLIT, Examples, Source
from vit_jax.data.joining import joined, source_of_files
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.sampling import hold_out
from vit_jax.data.sources import is_files
from vit_jax.data.summaries import content_hashes
from vit_jax.datasets.memory import Memory
from vit_jax.datasets.sources import is_at_hand, open_source, table
from vit_jax.datasets.sources.cells import marks_of, mostly_marks
from vit_jax.datasets.sources.columns import flagged_split, splits_in
from vit_jax.datasets.sources.folder import open_folder
from vit_jax.datasets.sources.names import tidy_label
from vit_jax.datasets.splitting import DataOptions, Needs, divide
from vit_jax.messages import InputError
from vit_jax.own_code import meaning_of
from vit_jax.tasks import Task
from vit_jax.text_files import MAX_CORPUS_BYTES, read_text
from vit_jax.transfer.config import SOLVED_TASKS, architecture_changes

Json = dict[str, Any]
_VIT_OPTIONS = {
    "positions": "learned",
    "registers": 0,
    "qk_norm": False,
    "patch_dropout": 0.0,
    "patch_overlap": 0,
}
_NOT_TRAINING = ("vit_jax/curation/", "vit_jax/comparison/", "vit_jax/studies/")


def metadata(fields: Json) -> Json:
    """Upgrades the fields of `metadata.json`."""
    if fields["format_version"] < 3:
        score = "bleu" if fields["task"] == "translation" else "accuracy"
        fields = {"task_attributes": {}, "code": [], "extensions": [], "witness": {}} | fields
        fields["objective"] = fields.get("objective") or {"score": score, "maximize": True}
        fields["model"] = _module(fields["model"])
        for entry in fields["code"]:
            entry["files"] = {
                n: x for n, x in entry["files"].items() if not n.startswith(_NOT_TRAINING)
            }
    config = {key: x for key, x in fields["config"].items() if key != "rules"}
    return fields | {"config": config | _without_first_probe(fields)}


def _without_first_probe(fields: Json) -> Json:
    """Returns the keys with which older fine-tuning goes on, since it has no probe beside it.

    Format 3 began from a probe's head, and kept its best weights by `val`.
    """
    config = fields["config"]
    if not (config.get("init_from") and config["task"] in SOLVED_TASKS):
        return {}
    values = {key: tuple(x) if isinstance(x, list) else x for key, x in config.items()}
    would_have_probe = (
        config.get("transfer.method") == "finetune"
        and not (config.get("teacher") or config.get("data.labelled"))
        and not architecture_changes(nest(values))
    )
    if not would_have_probe:
        return {}
    kept_best = config.get("transfer.from_probe", False) and "val data" in fields["inputs"]
    return {"transfer.from_probe": False} | ({"train.keep_best": True} if kept_best else {})


def _module(spec: Any) -> Any:
    """`ModernViT` became the one `ViT`, and the field `skip_unread` became only a config key."""
    if not isinstance(spec, dict):
        return [_module(each) for each in spec] if isinstance(spec, list) else spec
    if text := spec.get("description"):
        return spec | {"description": re.sub(r" skip_unread = \w+|\bModern(?=ViT\()", "", text)}
    is_vit = "distill_token" in spec
    spec = {key: _module(x) for key, x in spec.items() if not (is_vit and key == "skip_unread")}
    if spec.get("module") in ("ViT", "ModernViT"):
        spec |= {"module": "ViT"} | {key: x for key, x in _VIT_OPTIONS.items() if key not in spec}
    return spec


def record(fields: Json, workdir: Path) -> Json:
    """Upgrades the record of a checkpoint from before format 3.

    The user's files are hashed anew, from the workdir's copies.
    """
    progress = fields["progress"]
    progress = {"step_seconds": progress.get("training_seconds", 0.0)} | progress
    witness = fields.get("witness", {})
    for name, old in witness.get("meanings", {}).items():
        entries = (x for x in _stored(workdir)["code"] if x["files"].get(name) == old)
        copies = (workdir / "code" / entry["source"] / name for entry in entries)
        if copy := next(filter(Path.is_file, copies), None):
            witness["meanings"][name] = meaning_of(copy.read_bytes())
    return fields | {"progress": progress, "witness": witness}


def state(stored: Json, wanted: Json) -> Json:
    """Upgrades an optimiser's state. In format 1, Adam had any matrix not called `kernel`.

    Such a matrix now belongs to Muon, and takes its momentum along. And before format 3, a
    schedule-free run kept no weights to evaluate. Its next step computes them.
    """
    for name in wanted.keys() - stored.keys():
        if name.startswith("ema/"):
            stored[name] = stored[f"{name.split('/')[1]}/{name.removeprefix('ema/')}"].copy()
            continue
        parameter = name.partition("/trace/")[2]
        stored[name] = next(x for n, x in stored.items() if n.endswith(f"/mu/{parameter}"))
    return stored


def splits(folder: Path, data: DataOptions) -> dict[str, Any] | None:
    """Recovers the examples of a run that did not list them, if its data is still what it was.

    The older readers guessed at a table's columns. Each possible reading is tried here, and the
    run's fingerprints say which one it used.
    """
    stored = _stored(folder)
    if stored["format_version"] > 2:
        return None
    data = dataclasses.replace(data, bit_depth=stored["preprocessing"].get("bit_depth", 0))
    # A run that began in format 1 kept that format's rules when it was saved in format 2.
    is_format_1 = stored["config"].get("rules", 1) == 1
    with contextlib.redirect_stderr(io.StringIO()):
        readings: Iterable[dict[str, tuple[Any, str]]]
        if stored["task"] == "translation":
            readings = [_sentences(data, stored, is_format_1)]
        else:
            readings = _images(data, stored, is_format_1)
        for found in readings:
            fingerprints = {f"{name} data": each for name, (_, each) in found.items()}
            if fingerprints.items() <= stored["inputs"].items():
                return {name: split for name, (split, _) in found.items()}
    return None


def seen(
    stored: dict[str, Memory], folder: Path, config: ConfigDict, task: Task
) -> dict[str, Memory]:
    """Recovers what a run was trained on from its data, for its "body" and its "head".

    Formats 1 and 2 stored nothing of that, and format 3 neither subjects nor sketches.
    """
    data = typed(DataOptions, config.data)
    has_images = config.task != "translation"
    preprocessing = _stored(folder)["preprocessing"]
    reading = Preprocessing.from_json(preprocessing).reading if has_images else {}
    reading |= {"check_depth": False}  # The run has read these images, whatever their depth.
    if not stored:
        is_probe = has_images and config.transfer.method == "linear_probe"
        stored = {"head" if is_probe else "body": _trained_on(folder, data, reading)}
    if not (has_images and is_at_hand(data.source) and is_files(data.source)):
        return stored
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            examples = joined(data.open(task.labels).values()).read_with(**reading)
    except InputError:
        return stored
    if data.is_large(examples):
        return stored
    hashes = content_hashes(examples)
    recovered = {}
    for part, memory in stored.items():
        rows = np.flatnonzero(np.isin(hashes, memory.hashes))
        how = data.matching(task.categorical)
        recovered[part] = memory | Memory.of(examples.take(rows), hashes[rows], how, sketched=True)
    return recovered


def _trained_on(folder: Path, data: DataOptions, reading: Json) -> Memory:
    """Hashes a run's training examples. The cache keeps the hashes, for when the data is gone."""
    key = digest("trained on", sorted(_stored(folder)["inputs"].items()))
    if cached := recall(key):
        return Memory(cached["hashes"])
    try:
        found = splits(folder, data) if is_at_hand(data.source) else None
    except InputError:
        found = None
    if not found:
        return Memory(has_gaps=True)
    train = found["train"]
    if isinstance(train, Examples):
        hashes = content_hashes(train.read_with(**reading))
    else:
        hashes = np.array([decoding.hash_of(text.encode()) for text in train.sources], np.uint64)
    remember(key, {"hashes": hashes})
    return Memory(hashes)


def _stored(folder: Path) -> Json:
    return json.loads((folder / "metadata.json").read_bytes())


def _by_position(found: dict[str, Any], strata: Any, data: DataOptions) -> dict[str, Any]:
    """Splits as format 1 did: by the examples' order, within the classes that `strata` gives."""
    splits = data.wanted({"train" if name == UNSPLIT else name: x for name, x in found.items()})
    if fraction := data.fraction_to_hold_out(splits):
        kept, held = hold_out(strata(splits["train"]), fraction, data.split_seed)
        splits |= {"val": splits["train"].take(held), "train": splits["train"].take(kept)}
    return {name: x.take(data.sample_of(name, strata(x))) for name, x in splits.items() if len(x)}


def _sentences(data: DataOptions, stored: Json, is_format_1: bool) -> dict[str, tuple[Any, str]]:
    """Returns each split of a translation run, with the fingerprint that its format gave it.

    Format 1 hashed text without normalising it to NFC, and ended a line at a carriage return too.
    """
    from vit_jax.translation.parallel_text import encode_pairs, open_parallel
    from vit_jax.translation.tokenizer import Tokenizer, tidy

    def as_it_was(file: str, lines: list[int]) -> list[str]:
        text = read_text(Path(file), MAX_CORPUS_BYTES, newline="")
        if "\n" in text and re.search(r"\r(?!\n)", text):
            raise InputError(
                f"{file} has carriage returns that this run took for the ends of lines. "
                "Replace them by line feeds."
            )
        every = re.split(r"\r\n?|\n", text)
        return [tidy(every[line - 1]) for line in lines]

    tokenizer = Tokenizer(**stored["preprocessing"])
    languages = (stored["config"]["data.source_language"], stored["config"]["data.target_language"])
    found = {}
    source = open_parallel(data.source, languages)
    for name, pairs in _by_position(source, lambda x: np.zeros(len(x), int), data).items():
        encoded = encode_pairs(pairs, tokenizer, skip_too_long=True)
        text = old = encoded.text
        if is_format_1 and is_files(data.source):
            sources, targets = (as_it_was(file, text.lines) for file in text.files)
            old = dataclasses.replace(text, sources=sources, targets=targets)
        found[name] = text, dataclasses.replace(encoded, text=old).fingerprint()
    return found


def _images(
    data: DataOptions, stored: Json, is_format_1: bool
) -> Iterator[dict[str, tuple[Examples, str]]]:
    """Yields the splits and their fingerprints for each way that an old run may have read data."""
    path = Path(data.source)
    if is_files(data.source) and not path.exists():
        return
    kinds = [(True, "required")]  # A task's `categorical` and `labels`, which were not stored.
    if stored["task"] != "classification":
        others = [(False, "tags"), (False, "required"), (True, "optional"), (False, "optional")]
        kinds = others + kinds
    for categorical, labels in kinds:
        if not is_files(data.source):
            sources: Iterable[Source] = [open_source(data.source, data.archive)]
        elif path.is_file():
            sources = _tables(path, labels, is_format_1)
        else:
            open_today = functools.partial(open_folder, loose=labels == "optional")
            # `map` is lazy, so an error in reading the folder is suppressed below.
            sources = map(_folder if is_format_1 else open_today, [path])
        with contextlib.suppress(InputError):
            for source in sources:
                with contextlib.suppress(InputError):
                    if is_format_1:
                        yield _as_in_format_1(source, data, stored)
                    else:
                        yield _as_in_format_2(source, data, Needs(categorical, labels))


def _as_in_format_1(
    source: Source, data: DataOptions, stored: Json
) -> dict[str, tuple[Examples, str]]:
    found = {}
    for name, examples in _by_position(source, lambda x: x.labels, data).items():
        examples = examples.relabelled(stored["class_names"])
        decoded_as_then = dataclasses.replace(examples, decode=_decoder(examples))
        hashes = decoded_as_then.read_each(decoding.image_hash)
        found[name] = _fingerprinted(examples, [x if isinstance(x, int) else 0 for x in hashes])
    return found


def _as_in_format_2(
    source: Source, data: DataOptions, needs: Needs
) -> dict[str, tuple[Examples, str]]:
    """Format 2 split as today's code does with no groups, and no knowledge of what was seen."""
    found = {
        "train" if name == UNSPLIT else name: x.read_with(bit_depth=data.bit_depth)
        for name, x in source.items()
    }
    if "train" not in found:
        raise InputError("This reading has nothing to train on.")
    splits = divide(found, dataclasses.replace(data, group="none", scan="always"), needs)
    return {name: _fingerprinted(x, content_hashes(x).tolist()) for name, x in splits.items()}


def _fingerprinted(examples: Examples, hashes: list[int]) -> tuple[Examples, str]:
    found = np.array(hashes, np.uint64)
    rows = np.flatnonzero(found)  # An unreadable image's hash is 0.
    content = digest(found[rows], examples.labels[rows])
    return examples.take(rows), f"{len(rows)} images, fingerprint {content[:16]}"


def _decoder(examples: Examples) -> Any:
    """Format 1 decoded images whole, without their colour profile or their declared depth."""

    def decode(id: str, _: Any) -> Image.Image:
        try:
            image = Image.open(io.BytesIO(encoded(id)), formats=decoding.formats())
            image.load()
            image.info.pop("icc_profile", None)
            return decoding.to_rgb(image, decoding.DecodeOptions(bit_depth=16))
        except Exception as error:  # As in `read_image`.
            raise decoding.UnreadableImage(str(error)) from error

    owner = getattr(examples.decode, "__self__", None)  # TFDS's reader. The digits have no files.
    encoded = owner.encoded if owner else lambda id: Path(id).read_bytes()
    return decode if owner or examples.decode is decoding.read_image else examples.decode


def _folder(root: Path) -> Source:
    """Reads a folder as format 1 did.

    Only the exact names of splits counted, and a file server's own folders were read too.
    """

    def visible(folder: Path) -> list[Path]:
        return sorted(x for x in folder.iterdir() if x.name[0] != "." and x.name != "__MACOSX")

    def is_image(path: Path) -> bool:
        return path.name.lower().endswith(decoding.EXTENSIONS) and not path.is_dir()

    def images(path: Path, parents: tuple[Path, ...]) -> Iterator[str]:
        if path.is_dir() and path.resolve() not in parents:
            for inner in visible(path):
                yield from images(inner, (*parents, path.resolve()))
        elif is_image(path):
            yield str(path)

    def labelled(folder: Path) -> list[tuple[str, str]]:
        return [
            (path, unicodedata.normalize("NFC", each.name))
            for each in filter(Path.is_dir, visible(folder))
            for path in images(each, (folder.resolve(),))
        ]

    folders = list(filter(Path.is_dir, visible(root)))
    found: dict[str, Any] = {}
    named = [each for each in folders if each.name.lower() in SPLIT_NAMES]
    for each in named:
        inner = visible(each)
        if any(map(Path.is_dir, inner)) and (named == folders or not any(map(is_image, inner))):
            found.setdefault(SPLIT_NAMES[each.name.lower()], []).extend(labelled(each))
    return source_of_files(found or {UNSPLIT: labelled(root)})


def _tables(file: Path, kind: str, is_format_1: bool) -> Iterator[Source]:
    """Yields the table with each column as the labels, and with each or none as the split."""
    read = table.read_table(file)
    others = [n for n in range(len(read.header)) if n != read.path]
    flags = [n for n in others if flagged_split(read.header[n])]
    marked = [n for n in others if read.header[n] and mostly_marks(read.columns[n])]
    tags = [
        n
        for n in marked
        if not re.fullmatch(r"(?i)(is|in|for).?(train|val|test).*|valid|test", read.header[n])
    ]
    marks = {read.header[n].replace(";", ","): marks_of(read.columns[n]) for n in tags}
    from_marks = [
        ";".join(x for x in marks if marks[x][row] == 1) for row in range(len(read.lines))
    ]
    tidy = functools.partial(unicodedata.normalize, "NFC") if is_format_1 else tidy_label

    for columns in ([], *([n] for n in others), *([flags] if len(flags) > 1 else [])):
        try:
            splits = splits_in(read, columns)
            paths = table.find_files(read, splits)
        except InputError:
            continue
        for cells in (*(read.columns[n] for n in others), from_marks, [""] * len(paths)):
            labels = table.tags_by_image(paths, cells) if kind == "tags" else list(map(tidy, cells))
            found: dict[str, set[tuple[str, str]]] = {}
            for split, path, label in zip(splits, paths, labels, strict=True):
                found.setdefault(split, set()).add((path, label))
            yield source_of_files({split: sorted(pairs) for split, pairs in found.items()})
