"""Labelling as an object: images by number, their labels, and a head that learns as they come.

The page of `label` uses only `Labelling`, whose methods may be called from several threads.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
from threadpoolctl import threadpool_limits

from vit_jax.data.decoding import DecodeOptions, read_image
from vit_jax.data.examples import Examples
from vit_jax.data.neighbours import unit
from vit_jax.datasets.sources.columns import LABELLED, NO_CLASS, REMOVED
from vit_jax.datasets.sources.label_checks import check_spelling
from vit_jax.datasets.sources.label_sheet import (
    TAG_SEPARATOR,
    Row,
    joined_names,
    names_in,
    row_with,
)
from vit_jax.datasets.sources.names import tidy_label
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.files import acquire_lock, local_path
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.search import readable
from vit_jax.labelling.audit import audit_source
from vit_jax.labelling.choosing import Suggestions, next_rows
from vit_jax.labelling.findings import Findings
from vit_jax.labelling.judge import DEFAULT_OPTIONS, JudgedFeatures, judge_of
from vit_jax.labelling.sheet import Sheet, checked_file
from vit_jax.messages import InputError, cannot_write, printable, progress_bar, say
from vit_jax.text_files import as_cell, from_cell

MAX_NAME = 100  # Characters in a class's name.
MAX_CLASSES = 1000
MAX_NEXT = 2000  # Images that `next` can be asked for.
MAX_UNDOS = 200
MAX_NOTICES = 5
LEAST_TO_CHOOSE = 200  # Images whose features must be known before any is chosen for labelling.
FIRST_CHUNK = 32
CHUNK_SECONDS = 5  # Features come in chunks, which double until one takes this long.


@dataclasses.dataclass(frozen=True)
class _Action:
    """One change, with what `undo` needs to take it back."""

    before: dict[int, Row]
    tickets_before: dict[int, str]  # For each of those rows, the change that had set it.
    classes_before: list[str]
    classes_after: list[str]


@dataclasses.dataclass(frozen=True)
class _Learned:
    """What the labels so far have taught."""

    head: Suggestions | None  # None until there are two different labels.
    suggestions: np.ndarray  # For each image, as text. None where there is none.
    blank: np.ndarray  # The images that have features, and no label.
    done: np.ndarray  # The images that the head learned from.


def _locked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method hold the lock, and first take in any changes to the files."""

    @functools.wraps(method)
    def run(self: "Labelling", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._refresh()
            return method(self, *args, **kwargs)

    return run


class Labelling:
    """A session of labelling a source's images, on which the page of `label` is built.

    Use the session in a `with` statement. An image is known by its number, which is its position in
    `paths`. Each change is in the file `out` before its method returns, and that method returns a
    ticket for `undo`.

    `model` gives the features, and is by default DINOv2-S. With `tags`, an image may have several
    labels. `table` takes the keys for reading a table, such as `label_column`.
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
            self._held = held.pop_all()
        self.paths: list[str] = []  # The path of each image.
        self.version = 0  # Counts the changes to labels and to features.
        self.unreadable: dict[int, str] = {}  # By number, why an image cannot be read.
        self._files: list[tuple[str, int]] = []  # The paths, with their checksums.
        self._features = np.zeros((0, 0), np.float32)
        self._has_features = np.zeros(0, bool)
        self._findings: Findings | None = None
        self._actions: dict[str, _Action] = {}
        self._tickets: dict[int, str] = {}  # For an image, the last change to its row.
        self._notices: list[dict[str, Any]] = []
        self._file_problem = ""  # Why the file of labels cannot be read at present.
        self._learned_at: tuple[int, _Learned] | None = None
        self._device = threading.Lock()  # One thread at a time runs the model.
        self._catch_up()

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Changes from outside: edits of the file, and images that were renamed or deleted.

    def _refresh(self) -> None:
        try:
            if self.sheet.refresh():
                self._catch_up()
            self._file_problem = ""
        except InputError as error:  # The labels can still be seen, and no change is saved.
            if str(error) != self._file_problem:
                say(str(error))
            self._file_problem = str(error)

    def _catch_up(self) -> None:
        """Follows the sheet's images, and passes on what it has to tell the user."""
        before = self._files
        self._files = [(entry.path, entry.checksum) for entry in self.sheet.entries]
        self.paths = [path for path, _ in self._files]
        if added := len(self._files) - len(before):
            self._features = np.pad(self._features, ((0, added), (0, 0)))
            self._has_features = np.pad(self._has_features, (0, added))
        self.unreadable = {  # An image whose file has changed is tried again.
            number: cause
            for number, cause in self.unreadable.items()
            if self._files[number] == before[number] and number not in self.sheet.missing
        }
        for notice in self.sheet.notices:
            say(notice.text)
            ticket = self._new_ticket(notice.before, self.sheet.classes) if notice.before else None
            self._notices.append({"id": secrets.token_hex(8), "text": notice.text, "undo": ticket})
        self.sheet.notices.clear()
        del self._notices[:-MAX_NOTICES]
        self.version += 1

    @property
    def _is_done(self) -> np.ndarray:
        """Says for each image whether its features are known, or cannot be."""
        is_done = self._has_features.copy()
        is_done[[*self.unreadable, *self.sheet.missing]] = True
        return is_done

    # The features.

    @functools.cached_property
    def model(self) -> Classifier:
        return judge_of(self._given_model, purpose="label")

    @functools.cached_property
    def _judged(self) -> JudgedFeatures:
        return JudgedFeatures(self.model, len(self.paths))

    def compute_features(self) -> Iterator[int]:
        """Computes the missing features in chunks, and yields the size of each chunk.

        The order is random, so that what is known at any time is a fair sample.
        """
        with self._lock:
            order = np.random.default_rng(0).permutation(len(self.paths))
            waiting = order[~self._is_done[order]]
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
            features = unit(self._judged.of(split)) if len(split) else None
        with self._lock:
            if features is not None:
                if not self._features.size:
                    self._features = np.zeros((len(self.paths), features.shape[1]), np.float32)
                read = [numbers[path] for path in split.examples.ids]
                self._features[read] = features
                self._has_features[read] = True
            for path, cause in problems.items():
                if self.paths[numbers[path]] == path:  # Otherwise it was renamed meanwhile.
                    self.unreadable[numbers[path]] = cause
            self.version += 1

    @property
    def _learned(self) -> _Learned:
        if not self._learned_at or self._learned_at[0] != self.version:
            with threadpool_limits(1):  # The model may be using the other cores.
                self._learned_at = self.version, self._learn()
        return self._learned_at[1]

    def _learn(self) -> _Learned:
        """Fits the head to the user's own labels, but for those in a val or a test split."""
        rows = [entry.row for entry in self.sheet.entries]
        status = np.array([row.status for row in rows])
        is_users = np.isin(status, (LABELLED, NO_CLASS))
        is_train = ~np.isin(np.arange(len(rows)), list(self.sheet.held_out))
        is_there = ~np.isin(np.arange(len(rows)), list(self.sheet.missing))
        blank = np.flatnonzero(self._has_features & is_there & (status == ""))
        done = np.flatnonzero(self._has_features & is_users & is_train)
        suggestions = np.full(len(rows), None)
        if len({rows[n].label for n in done}) < 2:
            return _Learned(None, suggestions, blank, done)

        # "None of these" is a class like any other, called "". Among tags it means having none.
        given = [names_in(rows[n].label) if self.sheet.tags else {rows[n].label} for n in done]
        names = sorted(set().union(*given))
        index = {name: number for number, name in enumerate(names)}
        targets = np.zeros((len(done), len(names)), bool)
        for target, own_names in zip(targets, given, strict=True):
            target[[index[name] for name in own_names]] = True
        head = Suggestions.fit(self._features, done, targets, self.sheet.tags)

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
        if self._is_done.sum() < min(LEAST_TO_CHOOSE, len(self.paths)):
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

        return [number for number, row in self._shown_rows().items() if fits(row)]

    def _shown_rows(self) -> dict[int, Row]:
        """Returns the rows, but for the images that have neither a row nor a file any more."""
        entries = enumerate(self.sheet.entries)
        return {n: x.row for n, x in entries if x.row.is_listed or n not in self.sheet.missing}

    @_locked
    def missing(self) -> list[int]:
        """Lists the images whose files are gone, and that have not been removed."""
        rows = self._rows(sorted(self.sheet.missing))
        return [number for number, row in rows.items() if row.status != REMOVED]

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
        """Returns a dict for each of these images, with its name, label, status and suggestion."""
        rows = self._rows(numbers)
        return [
            {
                "id": number,
                "name": self.sheet.shown_name(self.paths[number]),
                "label": rows[number].label,
                "status": rows[number].status,
                "audited": rows[number].audited,
                "accepted": rows[number].accepted,
                "suggestion": self._learned.suggestions[number],
                "missing": number in self.sheet.missing,
                "error": self.unreadable.get(number),
            }
            for number in numbers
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
        rows = self._shown_rows()
        for row, count in collections.Counter(rows.values()).items():
            statuses[row.status] += count
            if row.status != REMOVED:
                sizes.update(dict.fromkeys(names_in(row.label), count))
        suggestions = collections.Counter(found.suggestions[found.blank] if found.head else ())
        audit = self._findings
        return {
            "version": self.version,
            "images": len(rows),
            "features": len(rows) - int((~self._is_done).sum()),
            "unreadable": len(self.unreadable),
            "missing": len(self.missing()),
            "tags": self.sheet.tags,
            "reads_text": bool(self._features.size and self.model.text_tower),
            "statuses": dict(statuses),
            "classes": [[name, sizes[name]] for name in self.sheet.classes],
            "suggestions": sorted(suggestions.items()),
            "accuracy": found.head.expected_accuracy(found.blank) if found.head else None,
            "findings": len(self.findings()) if audit else None,
            "not_checked": audit.not_checked if audit else {},
            "labels_since_audit": audit.unchecked_labels(self.sheet.entries) if audit else 0,
            "notices": list(self._notices),
            "file_problem": printable(self._file_problem.replace("\n", " ")),
        }

    # Changes. Each says what is wanted, so to repeat it does no harm, and returns a ticket to undo.

    @_locked
    def add_class(self, name: str) -> str:
        """Adds a class that no image has yet."""
        return self._change({}, [*self.sheet.classes, self._new_name(name, self.sheet.classes)])

    @_locked
    def rename_class(self, old: str, new: str) -> str:
        """Renames a class. If `new` is another class, the two are merged."""
        others = [name for name in self.sheet.classes if name != self._known(old)]
        new = new if new in others else self._new_name(new, others)

        def renamed(names: Iterable[str]) -> list[str]:
            return list(dict.fromkeys(new if name == old else name for name in names))

        changed = {}
        for number, (_, _, row) in enumerate(self.sheet.entries):
            if old in (names := names_in(row.label)):
                own = set(renamed(names - names_in(row.accepted)))
                new_names = set(renamed(names))
                changed[number] = _with_names(row, new_names, new_names - own)
        return self._change(changed, renamed(self.sheet.classes))

    @_locked
    def delete_class(self, name: str) -> str:
        """Deletes a class that no image has."""
        if any(self._known(name) in names_in(entry.row.label) for entry in self.sheet.entries):
            raise InputError(
                f"Some images still have the class {name}. Give them another class first."
            )
        return self._change({}, [x for x in self.sheet.classes if x != name])

    @_locked
    def label(self, numbers: Sequence[int], name: str) -> str:
        """Gives these images a class, or adds a tag to those that they have."""
        name = self._known(name)
        changed = {}
        for number, row in self._rows(numbers).items():
            others = names_in(row.label) if self.sheet.tags else set()
            changed[number] = row_with(
                others | {name}, names_in(row.accepted) - {name}, row.audited
            )
        return self._change(changed)

    @_locked
    def unlabel(self, numbers: Sequence[int], name: str) -> str:
        """Takes a tag or a class off those of the images that have it."""
        name = self._known(name)
        changed = {
            number: _with_names(row, names_in(row.label) - {name}, names_in(row.accepted))
            for number, row in self._rows(numbers).items()
            if name in names_in(row.label)
        }
        return self._change(changed)

    @_locked
    def mark(self, numbers: Sequence[int], status: str) -> str:
        """Marks images as "none" of the classes or as "removed", or with "" clears them."""
        if status not in ("", NO_CLASS, REMOVED):
            raise InputError(f"The status must be {NO_CLASS}, {REMOVED} or empty.")
        rows = self._rows(numbers).items()
        if status == REMOVED:  # A removed image keeps its label, for `restore`.
            return self._change({number: row._replace(status=REMOVED) for number, row in rows})
        return self._change({number: Row("", status, row.audited) for number, row in rows})

    @_locked
    def restore(self, numbers: Sequence[int]) -> str:
        """Brings removed images back, with the labels that they had."""
        changed = {
            number: row_with(names_in(row.label), names_in(row.accepted), row.audited)
            for number, row in self._rows(numbers).items()
            if row.status == REMOVED
        }
        return self._change(changed)

    @_locked
    def accept(self, numbers: Sequence[int], suggestion: str) -> str:
        """Accepts this suggestion for those of the images that still have no label."""
        if not suggestion:
            raise InputError(
                'A suggestion of "None of these" cannot be accepted in bulk. Select the images, '
                "and mark them."
            )
        names = set(map(self._known, suggestion.split(";") if self.sheet.tags else [suggestion]))
        rows = self._rows(numbers).items()
        return self._change({n: row_with(names, names, x.audited) for n, x in rows if not x.status})

    @_locked
    def undo(self, ticket: str) -> list[int]:
        """Takes a change back, and lists its images. Those that were changed again since stay."""
        if not (action := self._actions.get(ticket)):
            raise InputError(
                "That change cannot be undone: it is undone already, is too old, or was made "
                "before the label command was restarted."
            )
        rows = {n: row for n, row in action.before.items() if self._tickets[n] == ticket}
        after = {rows.get(n, entry.row) for n, entry in enumerate(self.sheet.entries)}
        used = {name for row in after for name in names_in(row.label)}
        # A class that was added or deleted since then stays so, unless an image needs it.
        still_wanted = [x for x in self.sheet.classes if x in used or x not in action.classes_after]
        deleted_since = set(action.classes_after) - set(self.sheet.classes) - used
        classes = dict.fromkeys([*action.classes_before, *still_wanted, *sorted(used)])
        self._save(rows, [name for name in classes if name not in deleted_since])
        self._tickets |= {number: action.tickets_before[number] for number in rows}
        del self._actions[ticket]
        return list(rows)

    def _change(self, rows: dict[int, Row], classes: list[str] | None = None) -> str:
        """Saves changed rows and classes, and returns the ticket that undoes the change."""
        before = self._rows(list(rows))
        classes_before = self.sheet.classes
        self._save(rows, classes_before if classes is None else classes)
        return self._new_ticket(before, classes_before)

    def _save(self, rows: dict[int, Row], classes: list[str]) -> None:
        if self._file_problem:  # To save would erase what the user has typed there.
            raise InputError(self._file_problem)
        self.sheet.save(rows, classes)
        self.version += 1

    def _new_ticket(self, before: dict[int, Row], classes_before: list[str]) -> str:
        ticket = secrets.token_hex(8)
        tickets_before = {number: self._tickets.get(number, "") for number in before}
        self._actions[ticket] = _Action(before, tickets_before, classes_before, self.sheet.classes)
        self._actions = dict(list(self._actions.items())[-MAX_UNDOS:])
        self._tickets |= dict.fromkeys(before, ticket)
        return ticket

    def _checked(self, numbers: Sequence[int]) -> Sequence[int]:
        if wrong := [n for n in numbers if not 0 <= n < len(self.paths)]:
            raise InputError(f"There is no image {wrong[0]}.")
        return numbers

    def _rows(self, numbers: Sequence[int]) -> dict[int, Row]:
        return {number: self.sheet.entries[number].row for number in self._checked(numbers)}

    def _known(self, name: str) -> str:
        if name not in self.sheet.classes:
            raise InputError(f"There is no class {name!r}. It may have been renamed.")
        return name

    def _new_name(self, name: str, others: list[str]) -> str:
        """Tidies a new class's name, and refuses one that training would refuse later."""
        name = tidy_label(name)
        fits_in_a_cell = from_cell(as_cell(name)) == name and not TAG_SEPARATOR.search(name)
        if not 0 < len(name) <= MAX_NAME or not fits_in_a_cell:
            raise InputError(
                f"A class's name must have from 1 to {MAX_NAME} characters, and no ; or |."
            )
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
        with self._lock:
            self._refresh()
            numbers = {path: number for number, path in enumerate(self.paths)}
        with self._device:
            table = TableOptions(group=self._table.group)
            audit = audit_source(self.sheet.file, self.model, DEFAULT_OPTIONS, table)
        with self._lock:
            numbers |= {path: number for number, path in enumerate(self.paths)}
            self._findings = Findings(audit, numbers)
            self.version += 1

    @_locked
    def findings(self) -> list[dict[str, Any]]:
        """Lists the findings that are not settled, each with its image's number as `id`."""
        if not self._findings:
            return []
        return self._findings.unsettled(self.sheet.entries, self.sheet.missing)

    @_locked
    def settle(self, number: int, kind: str, agree: bool, label: str | None = None) -> str:
        """Settles a finding. Agreeing takes its suggested label, or removes its image.

        `label` is the label that the user agrees to: the suggestion, or that of the copy that
        stays. It is needed for copies whose labels are `unclear`.
        """
        found = [x for x in self.findings() if (x["id"], x["kind"]) == (number, kind)]
        if not found:
            raise InputError("That finding has been settled already.")
        finding = found[0]
        row = self.sheet.entries[number].row
        looked_at = joined_names(names_in(row.audited) | {kind})
        if not agree:
            return self._change({number: row._replace(audited=looked_at)})
        if kind == "label":
            label = _chosen(label, [finding["suggestion"]])
            return self._change({number: row_with({self._known(label)}, set(), looked_at)})

        changed = {number: row._replace(status=REMOVED)}
        if kind == "duplicate" and finding["label"]:
            choices = list(filter(None, (finding["other_label"], finding["label"])))
            if finding["unclear"] and label is None:
                raise InputError(f"Say which label is right, as label=: {' or '.join(choices)}.")
            kept = self.sheet.entries[finding["other_id"]].row
            names = names_in(_chosen(label, choices))
            changed[finding["other_id"]] = row_with(names, set(), kept.audited)
        return self._change(changed)


def _chosen(label: str | None, choices: list[str]) -> str:
    """Returns the label that the user chose, which by default is the first."""
    if label is not None and label not in choices:
        raise InputError(f"That finding is no longer about {label!r}. Look at it again.")
    return label or choices[0]


def _with_names(row: Row, names: set[str], accepted: set[str]) -> Row:
    """Returns the row with other names. A removed image stays removed."""
    changed = row_with(names, accepted, row.audited)
    return changed._replace(status=REMOVED) if row.status == REMOVED else changed


@contextlib.contextmanager
def _claimed(file: Path) -> Iterator[None]:
    """Holds the lock that keeps a second `label` from writing the same file."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = acquire_lock(file.with_name(f".{file.name}.lock"))
    except filelock.Timeout:
        raise InputError(
            f"Another label command has {file} open. Use its page, or stop it."
        ) from None
    except OSError as error:
        raise cannot_write(file, error, "--out") from error
    try:
        yield
    finally:
        lock.release()
