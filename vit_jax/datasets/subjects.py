"""Subjects: the patient, video or specimen that an image shows, by a table's column or a folder.

A model that was trained on one image of a subject can recognise the subject in another.
"""

import collections
import os
import re
from pathlib import PurePath

import numpy as np

from vit_jax.data.decoding import hash_of
from vit_jax.data.examples import Examples, Source
from vit_jax.data.joining import joined
from vit_jax.datasets.sources.names import MISSING_LABEL, folders_below_class, tidy_label
from vit_jax.messages import InputError, listed

SUBJECT = "subject:"  # A column of `Examples` that holds ids is named by this and its header.
MIN_FOLDERS = 20  # Fewer folders than this, outside any class's folder, are not subjects.
_WHOLE_NUMBER = re.compile(r"0*(\d+)(\.0+|,00?)?")
_PLAIN_ID = re.compile(r"\d{1,4}")  # Any clinic may have given these to its own patients.
# Lesion 5 is not patient 5. Every other header, and a folder, is taken to name a person.
_OTHER_KINDS = re.compile(r"(?i)lesion|study|case|slide|specimen|video|group")


def tidy_id(cell: str) -> str:
    """Returns one spelling of an id: `5`, `5.0` and `005` are "5". A missing id is ""."""
    text = tidy_label(cell)
    if MISSING_LABEL.fullmatch(text):
        return ""
    number = _WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text.casefold()


def is_plain(subject: str) -> bool:
    return bool(_PLAIN_ID.fullmatch(subject))


def subject_hash(header: str, subject: str) -> int:
    """Hashes an id with its kind, so that `patient_id` and `Subject` name the same people."""
    other_kind = _OTHER_KINDS.search(header)
    kind = other_kind[0].lower() if other_kind else "person"
    return hash_of(f"{kind} {subject}".encode(errors="replace"))


def subject_columns(examples: Examples) -> dict[str, np.ndarray]:
    """Returns each image's id in each of a table's columns of subjects, by the header."""
    return {
        name.removeprefix(SUBJECT): _tidy_ids(cells)
        for name, cells in examples.columns.items()
        if name.startswith(SUBJECT)
    }


def subjects_of(examples: Examples, how: str, categorical: bool) -> dict[str, np.ndarray]:
    """Returns the columns of subjects or, without any, the folders. `how` is `data.group`."""
    if how == "none":
        return {}
    if how == "folder":
        return {"folder": _folders(examples)}
    columns = subject_columns(examples)
    if columns or not examples.are_files:
        return columns
    return {"folder": _tidy_ids(subject_folders(examples, categorical))}


def possible_subjects(
    examples: Examples, how: str, categorical: bool
) -> list[set[tuple[str, str]]]:
    """Returns the (header, id) pairs under which each image's subject may be known elsewhere.

    Every folder below the class counts, since a small set may have only one subject in a class.
    """
    found: list[set[tuple[str, str]]] = [set() for _ in range(len(examples))]
    for header, ids in subjects_of(examples, how, categorical).items():
        for pairs, subject in zip(found, ids.tolist(), strict=True):
            pairs.add((header, subject))
    if how == "auto" and examples.are_files and not subject_columns(examples):
        for pairs, folders in zip(found, folders_below_class(examples), strict=True):
            pairs.update(("folder", tidy_id(folder)) for folder in folders)
    return found


def subject_folders(examples: Examples, categorical: bool) -> np.ndarray:
    """Returns each image's folder below its class, past any folders that hold the whole class."""
    below = folders_below_class(examples)
    if not any(below):
        return _own_folders(examples, categorical)
    by_class = collections.defaultdict(list)
    for label, folders in zip(examples.labels, below, strict=True):
        by_class[label].append("/".join(folders))
    shared_depths = {
        label: len(PurePath(os.path.commonpath(paths)).parts) for label, paths in by_class.items()
    }
    subjects = []
    for label, folders in zip(examples.labels, below, strict=True):
        unshared = folders[shared_depths[label] :]
        subjects.append(unshared[0] if unshared else "")
    return np.array(subjects)


def _own_folders(examples: Examples, categorical: bool) -> np.ndarray:
    """Returns each image's own folder, for a table whose paths do not name the classes.

    A folder that holds a whole class is no subject, and neither is one of only a few folders.
    """
    folders = _folders(examples)
    if categorical:
        distinct_pairs = set(zip(examples.labels, folders, strict=True))
        folders_in_class = collections.Counter(label for label, _ in distinct_pairs)
        holds_a_class = np.array([folders_in_class[label] == 1 for label in examples.labels], bool)
        folders[holds_a_class] = ""
    return folders if len(set(folders)) >= MIN_FOLDERS else np.full(len(folders), "")


def _folders(examples: Examples) -> np.ndarray:
    return np.array([os.path.dirname(path) for path in examples.ids], str)


def require_subjects_apart(source: Source, how: str, categorical: bool) -> None:
    """Refuses a source whose own splits have one subject on both sides."""
    if len(source) < 2:
        return
    split_of = np.repeat(list(source), [len(examples) for examples in source.values()])
    for header, ids in subjects_of(joined(source.values()), how, categorical).items():
        trained = set(ids[split_of == "train"].tolist()) - {""}
        for name in sorted(source.keys() - {"train"}):
            both = sorted(trained.intersection(ids[split_of == name].tolist()))
            if both:
                what = "subjects' folders" if header == "folder" else f"values of {header}"
                raise InputError(
                    f"These {what} are in both train and {name}, which would make the score too "
                    f"high:{listed(both, 5)}\nKeep each subject on one side. To have the table "
                    "split by subject instead, add --config.data.split_column=none. If these are "
                    "different subjects with the same names, add --config.data.same_subjects=no. "
                    "If the overlap is intended, add --config.data.group=none."
                )


def _tidy_ids(cells: np.ndarray) -> np.ndarray:
    distinct, rows = np.unique(cells, return_inverse=True)
    return np.array([tidy_id(cell) for cell in distinct.tolist()], str)[rows]
