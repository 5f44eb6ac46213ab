"""Two tabs, a spreadsheet, renamed files and restarts, against a plain model of the labels."""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import vit_jax
from tests.labelling.spreadsheet import Spreadsheet
from vit_jax.datasets.sources import open_source

IMAGES = range(4)
NAMES = ("cat", "dog", "owl")
images = st.sampled_from(IMAGES)
selections = st.lists(images, min_size=1, max_size=2, unique=True)
names = st.sampled_from(NAMES)
tabs = st.sampled_from([0, 1])
while_running = precondition(lambda self: self.session)
while_editing = precondition(lambda self: self.spreadsheet)


@dataclasses.dataclass(frozen=True)
class State:
    """What an image should have."""

    own: frozenset = frozenset()
    accepted: frozenset = frozenset()
    mark: str = ""  # "none", "removed", or "deleted" for an image that has no row.

    @property
    def cells(self):
        status = "accepted" if self.accepted else "labelled" if self.own else ""
        return ";".join(sorted(self.own | self.accepted)), self.mark or status


class Labellers(RuleBasedStateMachine):
    """An image's file holds its number, so a label that moves to another image is seen."""

    def __init__(self, tags):
        super().__init__()
        self.tags = tags
        self.column = "tags" if tags else "label"
        self.folder = Path(tempfile.mkdtemp())
        self.file = self.folder / "labels.csv"
        self.paths = [self.folder / f"{image}.png" for image in IMAGES]
        for image, path in enumerate(self.paths):
            path.write_text(str(image))
        self.renames = 0
        self.states = dict.fromkeys(IMAGES, State())
        self.authors = dict.fromkeys(IMAGES)  # The last change to each image.
        self.note = None  # In a column of the user's own, beside the first image.
        self.spreadsheet = None
        self.saved = None  # What the spreadsheet has saved, and label has yet to read.
        self.session = None
        self.start()
        for name in NAMES:
            self.session.add_class(name)

    def teardown(self):
        if self.session:
            self.session.close()
        shutil.rmtree(self.folder)

    def image_of(self, row):
        return int((self.folder / row["path"]).read_text())

    # The tabs.

    def change(self, tab, ticket, states):
        self.undos[tab].append((ticket, {n: (self.states[n], self.authors[n]) for n in states}))
        self.states |= states
        self.authors |= dict.fromkeys(states, ticket)

    @while_running
    @rule(tab=tabs, chosen=selections, name=names)
    def label(self, tab, chosen, name):
        old = {n: self.states[n] if self.tags else State() for n in chosen}
        new = {n: State(x.own | {name}, x.accepted - {name}) for n, x in old.items()}
        self.change(tab, self.session.label(chosen, name), new)

    @while_running
    @rule(tab=tabs, chosen=selections, name=names)
    def unlabel(self, tab, chosen, name):
        old = {n: x for n in chosen if name in (x := self.states[n]).own | x.accepted}
        new = {n: State(x.own - {name}, x.accepted - {name}, x.mark) for n, x in old.items()}
        self.change(tab, self.session.unlabel(chosen, name), new)

    @while_running
    @rule(tab=tabs, chosen=selections, mark=st.sampled_from(["", "none", "removed"]))
    def mark(self, tab, chosen, mark):
        new = dict.fromkeys(chosen, State(mark=mark))
        if mark == "removed":
            old = {n: self.states[n] for n in chosen}
            new = {
                n: x if x.mark == "deleted" else dataclasses.replace(x, mark=mark)
                for n, x in old.items()
            }
        self.change(tab, self.session.mark(chosen, mark), new)

    @while_running
    @rule(tab=tabs, chosen=selections, suggested=st.lists(names, min_size=1, unique=True))
    def accept(self, tab, chosen, suggested):
        suggested = suggested if self.tags else suggested[:1]
        new = {n: State(accepted=frozenset(suggested)) for n in chosen if self.states[n] == State()}
        self.change(tab, self.session.accept(chosen, ";".join(suggested)), new)

    @precondition(lambda self: self.session and any(self.undos))
    @rule(tab=tabs)
    def undo(self, tab):
        ticket, before = (self.undos[tab] or self.undos[1 - tab]).pop()
        self.session.undo(ticket)
        for image, (state, author) in before.items():
            if self.authors[image] == ticket:
                self.states[image] = state
                self.authors[image] = author

    # The spreadsheet. It knows only what it read when it opened the file.

    @while_running
    @rule()
    def open_spreadsheet(self):
        self.spreadsheet = Spreadsheet(self.file)
        self.rows = {self.image_of(row): row for row in self.spreadsheet.rows}
        self.opened = {image: self.states[image] for image in self.rows}
        self.typed = dict(self.opened)
        self.last_read = dict(self.opened)

    @while_editing
    @rule(image=images, typed=st.lists(names, unique=True), separator=st.sampled_from(["; ", "|"]))
    def type_label(self, image, typed, separator):
        if image not in self.rows:
            return
        typed = typed if self.tags else typed[:1]
        self.rows[image][self.column] = separator.join(typed)
        old = self.opened[image]
        mark = "" if typed and old.mark == "none" else old.mark
        self.typed[image] = State(frozenset(typed) - old.accepted, old.accepted & {*typed}, mark)
        self.save()

    @while_editing
    @rule(image=st.sampled_from(IMAGES[1:]))
    def delete_row(self, image):
        if image in self.rows:
            self.spreadsheet.rows.remove(self.rows.pop(image))
            self.typed[image] = State(mark="deleted")
            self.save()

    @while_editing
    @rule(note=st.sampled_from(["-33.87", "=A1", "a, b"]))
    def write_note_and_sort(self, note):
        self.spreadsheet.header = list(dict.fromkeys([*self.spreadsheet.header, "note"]))
        self.rows[0]["note"] = note
        self.spreadsheet.rows.reverse()
        self.save()

    def save(self):
        self.spreadsheet.save()
        self.saved = dict(self.typed)
        self.note = self.rows[0].get("note")
        if self.session:
            self.read_edits()

    def read_edits(self):
        """Whatever the user has changed since the last reading is their latest word."""
        for image, state in self.saved.items():
            if state not in (self.last_read[image], self.states[image]):
                self.states[image] = state
                self.authors[image] = object()
        self.last_read = self.saved
        self.saved = None

    # The files, and the server.

    @rule(image=images)
    def rename(self, image):
        self.renames += 1
        self.paths[image] = self.paths[image].rename(self.folder / f"new {self.renames}.png")

    @rule(pair=st.lists(images, min_size=2, max_size=2, unique=True))
    def swap_names(self, pair):
        one, other = (self.paths[image] for image in pair)
        spare = one.rename(self.folder / "spare")
        self.paths[pair[1]] = other.rename(one)
        self.paths[pair[0]] = spare.rename(other)

    @while_running
    @rule()
    def stop(self):
        self.session.close()  # That only frees the lock, as a kill does.
        self.session = None

    @precondition(lambda self: not self.session)
    @rule()
    def start(self):
        self.session = vit_jax.Labelling(self.folder, self.file, tags=self.tags)
        self.undos = [], []
        if self.saved:
            self.read_edits()

    @invariant()
    def the_page_the_file_and_training_have_what_was_done(self):
        if not self.session:
            return
        listed = {n: state.cells for n, state in self.states.items() if state.mark != "deleted"}
        shown = {x["id"]: (x["label"], x["status"]) for x in self.session.images(IMAGES)}
        assert shown == dict.fromkeys(IMAGES, ("", "removed")) | listed
        assert self.session.paths == list(map(str, self.paths))

        rows = Spreadsheet(self.file).rows
        stored = [(self.image_of(x), (x[self.column], x["label_status"])) for x in rows]
        assert sorted(stored) == sorted(listed.items())
        assert next(row for row in rows if self.image_of(row) == 0).get("note") == self.note

        used = ("labelled", "accepted", "none") if self.tags else ("labelled", "accepted")
        expected = {str(self.paths[n]): label for n, (label, x) in listed.items() if x in used}
        refusal = pytest.raises(vit_jax.InputError, match="no labels yet")
        with contextlib.nullcontext() if expected else refusal:
            kind = "tags" if self.tags else "required"
            (found,) = open_source(str(self.file), labels=kind).values()
            assert {path: found.label(row) for row, path in enumerate(found.ids)} == expected


@pytest.mark.slow
@pytest.mark.parametrize("tags", [False, True], ids=["classes", "tags"])
def test_the_labels_are_always_what_the_users_did(tags):
    options = settings(max_examples=30, stateful_step_count=30)
    run_state_machine_as_test(lambda: Labellers(tags), settings=options)
