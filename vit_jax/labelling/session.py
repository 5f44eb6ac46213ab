"""Labelling as an object: images by number, their labels, and a head that learns as they come.

The page of `label` uses only `Labelling`, whose methods may be called from several threads.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
from threadpoolctl import threadpool_limits

from vit_jax.data.decoding import DecodeOptions, read_image
from vit_jax.data.examples import Examples
from vit_jax.data.neighbours import unit
from vit_jax.datasets.sources.columns import ACCEPTED, LABELLED, NO_CLASS, REMOVED
from vit_jax.datasets.sources.label_checks import check_spelling
from vit_jax.datasets.sources.names import tidy_label
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.files import acquire_lock, local_path
from vit_jax.inference.audit import audit_source, judge_of
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.loader import LoadOptions
from vit_jax.inference.search import readable
from vit_jax.labelling.choosing import Head, next_rows
from vit_jax.labelling.sheet import Row, Sheet, checked_file
from vit_jax.messages import InputError, cannot_write, printable, progress_bar
from vit_jax.text_files import as_cell, from_cell, relative_path

MAX_NAME = 100  # Characters in a class's name.
MAX_CLASSES = 1000
MAX_NEXT = 2000  # Images that `next` can be asked for.
MAX_UNDOS = 200
LEAST_TO_CHOOSE = 200  # Images whose features must be known before any is chosen for labelling.
FIRST_CHUNK = 32
CHUNK_SECONDS = 5  # Features come in chunks, which double until one takes this long.


@dataclasses.dataclass(frozen=True)
class _Action:
    """One change, with what `undo` needs to take it back."""

    before: dict[str, Row]
    after: dict[str, Row]
    classes_before: list[str]
    classes_after: list[str]


@dataclasses.dataclass(frozen=True)
class _Learned:
    """What the labels so far have taught."""

    head: Head | None  # None until there are two different labels.
    suggestions: np.ndarray  # For each image, as text. None where there is none.
    blank: np.ndarray  # The images that have features, and no label.
    done: np.ndarray  # The images that the head learned from.


def _tags(row: Row) -> set[str]:
    return set(row.label.split(";")) - {""}


def _locked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method hold the lock, and first take in any edits of the file of labels."""

    @functools.wraps(method)
    def run(self: "Labelling", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self.version += self.sheet.refresh()
            return method(self, *args, **kwargs)

    return run


class Labelling:
    """Labels a source's images. Each change is in the file `out` before its method returns.

    `model` gives the features, by default DINOv2-S. `table` are keys such as `label_column`.
    `docs/python.md` lists the public names.
    """

    def __init__(
        self,
        source: str | Path,
        out: str | Path | None = None,
        model: Classifier | str | Path | None = None,
        *,
        tags: bool = False,
        **table: str,
    ) -> None:
        self._lock = threading.RLock()
        self._held = contextlib.ExitStack()
        self._given_model = model
        self._table = TableOptions(**table)
        file = checked_file(out) if out else None
        source = local_path(source, "A SOURCE")
        with contextlib.ExitStack() as held:
            if file:
                held.enter_context(_claimed(file))
            self.sheet = Sheet(source, file, self._table, tags)
            self.sheet.save({}, self.sheet.classes)
            self._held = held.pop_all()
        self.paths = list(self.sheet.rows)
        self._top = os.sep  # The folder of all the images. There is none across Windows drives.
        with contextlib.suppress(ValueError):
            self._top = os.path.commonpath([os.path.dirname(path) for path in self.paths])
        self.version = 0  # Counts the changes to labels and to features.
        self.unreadable: dict[int, str] = {}
        self._features = np.zeros((len(self.paths), 0), np.float32)
        self._has_features = np.zeros(len(self.paths), bool)
        self._findings: list[dict[str, Any]] | None = None
        self._actions: dict[str, _Action] = {}
        self._learned_at: tuple[int, _Learned] | None = None
        self._device = threading.Lock()  # One thread at a time runs the model.

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The features.

    @functools.cached_property
    def model(self) -> Classifier:
        return judge_of(self._given_model, LoadOptions(), "label")

    def compute_features(self) -> Iterator[int]:
        """Computes the missing features in chunks, and yields the size of each chunk.

        The order is random, so that what is known at any time is a fair sample.
        """
        order = np.random.default_rng(0).permutation(len(self.paths))
        waiting = order[~self._has_features[order] & ~np.isin(order, list(self.unreadable))]
        size = FIRST_CHUNK
        while len(waiting):
            chunk = waiting[:size]
            waiting = waiting[size:]
            started = time.monotonic()
            self._compute_chunk(chunk.tolist())
            if time.monotonic() - started < CHUNK_SECONDS:
                size *= 2
            yield len(chunk)

    def _compute_chunk(self, chunk: list[int]) -> None:
        numbers = {self.paths[number]: number for number in chunk}
        with self._device:
            split, problems = readable(self.model, Examples.of_files(list(numbers)))
            features = unit(self.model.runner.cached(split, "")) if len(split) else None
        with self._lock:
            if features is not None:
                if not self._features.size:
                    self._features = np.zeros((len(self.paths), features.shape[1]), np.float32)
                read = [numbers[path] for path in split.examples.ids]
                self._features[read] = features
                self._has_features[read] = True
            self.unreadable |= {numbers[path]: cause for path, cause in problems.items()}
            self.version += 1

    @property
    def _learned(self) -> _Learned:
        if not self._learned_at or self._learned_at[0] != self.version:
            with threadpool_limits(1):  # The model may be using the other cores.
                self._learned_at = self.version, self._learn()
        return self._learned_at[1]

    def _learn(self) -> _Learned:
        """Fits the head to the user's own labels, but for those in a val or a test split."""
        rows = [self.sheet.rows[path] for path in self.paths]
        status = np.array([row.status for row in rows])
        is_users = np.isin(status, (LABELLED, NO_CLASS))
        is_train = [path not in self.sheet.held_out for path in self.paths]
        blank = np.flatnonzero(self._has_features & (status == ""))
        done = np.flatnonzero(self._has_features & is_users & is_train)
        suggestions = np.full(len(rows), None)
        if len({rows[n].label for n in done}) < 2:
            return _Learned(None, suggestions, blank, done)

        # "None of these" is a class like any other, called "". Among tags it means having none.
        given = [_tags(rows[n]) if self.sheet.tags else {rows[n].label} for n in done]
        names = sorted(set().union(*given))
        index = {name: number for number, name in enumerate(names)}
        targets = np.zeros((len(done), len(names)), bool)
        for target, own_names in zip(targets, given, strict=True):
            target[[index[name] for name in own_names]] = True
        head = Head.fit(self._features, done, targets, self.sheet.tags)

        guesses = list(map(bytes, head.guesses[blank]))  # As bytes, a row can be a dict's key.
        texts = {guess: ";".join(itertools.compress(names, guess)) for guess in set(guesses)}
        suggestions[blank] = [texts[guess] for guess in guesses]
        return _Learned(head, suggestions, blank, done)

    # What there is to see. Images are known by their numbers, which index `paths`.

    def next(self, count: int) -> list[dict[str, Any]]:
        """Computes every image's features, and returns what `label --next --json` prints."""
        if not 0 < count <= MAX_NEXT:
            raise InputError(f"--next={count} must be from 1 to {MAX_NEXT:,}.")
        options: Any = {"desc": "Features", "unit": " images", "leave": False, "delay": 3}
        with progress_bar(total=len(self.paths), **options) as bar:
            for done in self.compute_features():
                bar.update(done)
        found = self.images(self.worth_labelling(count))
        return [{"path": self.paths[x["id"]], "suggestion": x["suggestion"]} for x in found]

    @_locked
    def worth_labelling(self, count: int) -> list[int]:
        """Chooses images to label next. Returns none until enough features are known."""
        if self._has_features.sum() + len(self.unreadable) < min(LEAST_TO_CHOOSE, len(self.paths)):
            return []
        found = self._learned
        with threadpool_limits(1):
            return next_rows(self._features, found.blank, found.done, found.head, count).tolist()

    @_locked
    def having(self, label: str | None = None, status: str | None = None) -> list[int]:
        """Lists the images that have this label and this status."""

        def fits(row: Row) -> bool:
            has_label = label is None or (label in row.label.split(";") and row.status != REMOVED)
            return has_label and status in (None, row.status)

        return [n for n, path in enumerate(self.paths) if fits(self.sheet.rows[path])]

    @_locked
    def suggested(self, label: str) -> list[int]:
        """Lists the unlabelled images for which this is the suggestion, with the surest first."""
        found = self._learned
        rows = np.flatnonzero(found.suggestions == label)
        return rows[np.argsort(-found.head.margins[rows])].tolist() if found.head else []

    def search(self, *, like: int | None = None, text: str = "") -> list[int]:
        """Sorts the images by their similarity to the image `like`, or to a text."""
        if like is None:
            with self._device:
                query = self.model.require_text_tower("A search by text").embed([text])[0]
        elif self._has_features[self._checked([like])[0]]:
            query = self._features[like]
        else:
            raise InputError("This image's features are not known yet. Try again in a moment.")
        rows = np.flatnonzero(self._has_features)
        return rows[np.argsort(-(self._features @ query)[rows])].tolist() if len(rows) else []

    @_locked
    def images(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        return [
            self.sheet.rows[self.paths[n]]._asdict()
            | {"id": n, "name": printable(relative_path(self.paths[n], self._top))}
            | {"suggestion": self._learned.suggestions[n], "error": self.unreadable.get(n)}
            for n in self._checked(numbers)
        ]

    def thumbnail(self, number: int, side: int) -> bytes:
        """Returns a JPEG of the image as a viewer shows it, with no side longer than `side`."""
        image = read_image(self.paths[self._checked([number])[0]], DecodeOptions(side=side))
        image.thumbnail((side, side))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=90, subsampling=0)
        return file.getvalue()

    @_locked
    def summary(self) -> dict[str, Any]:
        """Returns the counts and the classes that the page shows."""
        found = self._learned
        statuses = collections.Counter[str]()
        sizes = collections.Counter[str]()
        for row, count in collections.Counter(self.sheet.rows[x] for x in self.paths).items():
            statuses[row.status] += count
            if row.status != REMOVED:
                sizes.update(dict.fromkeys(_tags(row), count))
        suggestions = collections.Counter(found.suggestions[found.blank] if found.head else ())
        return {
            "version": self.version,
            "images": len(self.paths),
            "features": int(self._has_features.sum()) + len(self.unreadable),
            "unreadable": len(self.unreadable),
            "tags": self.sheet.tags,
            "reads_text": bool(self._features.size and self.model.text_tower),
            "statuses": dict(statuses),
            "classes": [[name, sizes[name]] for name in self.sheet.classes],
            "suggestions": sorted(suggestions.items()),
            "accuracy": found.head.expected_accuracy(found.blank) if found.head else None,
            "findings": None if self._findings is None else len(self.findings()),
        }

    # Changes. Each returns a ticket for `undo`.

    @_locked
    def add_class(self, name: str) -> str:
        return self._change({}, [*self.sheet.classes, self._new_name(name, self.sheet.classes)])

    @_locked
    def rename_class(self, old: str, new: str) -> str:
        """Renames a class. If `new` is another class, the two are merged."""
        others = [name for name in self.sheet.classes if name != self._known(old)]
        new = new if new in others else self._new_name(new, others)

        def renamed(names: Sequence[str]) -> list[str]:
            return list(dict.fromkeys(new if name == old else name for name in names))

        rows = {
            path: row._replace(label=";".join(sorted(renamed(row.label.split(";")))))
            for path, row in self.sheet.rows.items()
            if old in row.label.split(";")
        }
        return self._change(rows, renamed(self.sheet.classes))

    @_locked
    def delete_class(self, name: str) -> str:
        if any(self._known(name) in row.label.split(";") for row in self.sheet.rows.values()):
            raise InputError(f"Some images are {name}. Give them another class first.")
        return self._change({}, [x for x in self.sheet.classes if x != name])

    @_locked
    def label(self, numbers: Sequence[int], name: str) -> str:
        """Gives these images a class. A tag is added, or taken off if they all have it."""
        rows = self._rows(numbers)
        name = self._known(name)
        tags = {path: _tags(row) if self.sheet.tags else set() for path, row in rows.items()}
        all_have_it = all(name in tags[x] and row.status == LABELLED for x, row in rows.items())
        changed = {}
        for path, row in rows.items():
            own = tags[path] - {name} if all_have_it else tags[path] | {name}
            changed[path] = Row(";".join(sorted(own)), LABELLED if own else "", row.audited)
        return self._change(changed)

    @_locked
    def mark(self, numbers: Sequence[int], status: str) -> str:
        """Marks images as "none" of the classes or as "removed", or with "" clears them."""
        if status not in ("", NO_CLASS, REMOVED):
            raise InputError(f"The status must be {NO_CLASS}, {REMOVED} or empty.")
        changed = {}
        for path, row in self._rows(numbers).items():
            label = row.label if status == REMOVED else ""  # A removed image may be brought back.
            changed[path] = Row(label, status, row.audited)
        return self._change(changed)

    @_locked
    def accept(self, numbers: Sequence[int], suggestion: str) -> str:
        """Accepts this suggestion for those of the images that still have no label."""
        label = ";".join(map(self._known, suggestion.split(";"))) if suggestion else ""
        rows = self._rows(numbers).items()
        if not label:
            raise InputError('"None of these" is yours to say. Select the images, and mark them.')
        return self._change({p: Row(label, ACCEPTED, x.audited) for p, x in rows if not x.status})

    @_locked
    def undo(self, ticket: str) -> None:
        """Takes a change back, except in the rows that have been changed again since."""
        if not (action := self._actions.get(ticket)):
            raise InputError("That is too long ago to undo, or from before label was restarted.")
        rows = {
            path: row
            for path, row in action.before.items()
            if self.sheet.rows[path] == action.after[path]
        }
        used = {name for row in set((self.sheet.rows | rows).values()) for name in _tags(row)}
        # A class that was added or deleted since then stays so, unless an image needs it.
        still_wanted = [x for x in self.sheet.classes if x in used or x not in action.classes_after]
        deleted_since = set(action.classes_after) - set(self.sheet.classes) - used
        classes = dict.fromkeys([*action.classes_before, *still_wanted])
        self.sheet.save(rows, [name for name in classes if name not in deleted_since])
        del self._actions[ticket]
        self.version += 1

    def _change(self, rows: dict[str, Row], classes: list[str] | None = None) -> str:
        """Saves changed rows and classes, and returns the ticket that undoes the change."""
        classes = self.sheet.classes if classes is None else classes
        before = {path: self.sheet.rows[path] for path in rows}
        action = _Action(before, rows, self.sheet.classes, classes)
        self.sheet.save(rows, classes)
        ticket = secrets.token_hex(8)
        self._actions[ticket] = action
        self._actions = dict(list(self._actions.items())[-MAX_UNDOS:])
        self.version += 1
        return ticket

    def _checked(self, numbers: Sequence[int]) -> Sequence[int]:
        if wrong := [n for n in numbers if not 0 <= n < len(self.paths)]:
            raise InputError(f"There is no image {wrong[0]}.")
        return numbers

    def _rows(self, numbers: Sequence[int]) -> dict[str, Row]:
        return {self.paths[n]: self.sheet.rows[self.paths[n]] for n in self._checked(numbers)}

    def _known(self, name: str) -> str:
        if name not in self.sheet.classes:
            raise InputError(f"There is no class {name!r}. It may have been renamed.")
        return name

    def _new_name(self, name: str, others: list[str]) -> str:
        """Tidies a new class's name, and refuses one that training would refuse later."""
        name = tidy_label(name)
        fits_in_a_cell = from_cell(as_cell(name)) == name and not re.search("[;|]", name)
        if not 0 < len(name) <= MAX_NAME or not fits_in_a_cell:
            raise InputError(f"A class's name has from 1 to {MAX_NAME} letters, and no ; or |.")
        if len(others) >= MAX_CLASSES:
            raise InputError(f"The limit is {MAX_CLASSES:,} classes.")
        for other in [None, *others]:
            try:
                check_spelling([name, other] if other else [name])
            except InputError:
                like = f"the class {other!r}" if other else "a missing label"
                raise InputError(f"{name!r} looks like {like}. Choose another name.") from None
        return name

    # The audit's findings, as a queue.

    def audit(self) -> None:
        """Audits the labels as they stand in `out`."""
        if not self.sheet.file:
            raise InputError("To settle an audit's findings, give a file for the labels.")
        with self._device:
            table = TableOptions(group=self._table.group)
            found = audit_source(self.sheet.file, self.model, LoadOptions(), table).findings
        numbers = {path: n for n, path in enumerate(self.paths)}
        with self._lock:
            self._findings = [
                x | {"id": numbers[x["path"]], "other_id": numbers.get(x.get("same_as", ""))}
                for x in found
                if x["path"] in numbers
            ]
            self.version += 1

    @_locked
    def findings(self) -> list[dict[str, Any]]:
        """Lists the findings that are not settled, each with its image's number as `id`."""

        def is_open(x: dict[str, Any]) -> bool:
            row = self.sheet.rows[x["path"]]
            other = self.sheet.rows.get(x.get("same_as", ""), Row())
            is_gone = {row.status, other.status} & {REMOVED, NO_CLASS}
            is_changed = x["kind"] == "label" and row.label != x["label"]
            return not (is_gone or is_changed or x["kind"] in row.audited.split(";"))

        return list(filter(is_open, self._findings or ()))

    @_locked
    def settle(self, number: int, kind: str, agree: bool) -> str:
        """Settles a finding. Agreeing takes its suggested label, or removes its image."""
        found = [x for x in self.findings() if (x["id"], x["kind"]) == (number, kind)]
        if not found:
            raise InputError("That finding has been settled already.")
        if agree and kind != "label":
            return self.mark([number], REMOVED)
        ((path, row),) = self._rows([number]).items()
        row = row._replace(label=self._known(found[0]["suggestion"])) if agree else row
        return self._change({path: row._replace(audited=f"{row.audited};{kind}".lstrip(";"))})


@contextlib.contextmanager
def _claimed(file: Path) -> Iterator[None]:
    """Holds the lock that keeps a second `label` from writing the same file."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = acquire_lock(file.with_name(f".{file.name}.lock"))
    except filelock.Timeout:
        raise InputError(f"Another label has {file} open. Use its page, or stop it.") from None
    except OSError as error:
        raise cannot_write(file, error, "--out") from error
    try:
        yield
    finally:
        lock.release()
