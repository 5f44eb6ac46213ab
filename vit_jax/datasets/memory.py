"""What a model was trained on, in a form that recognises the same images and subjects elsewhere."""

import dataclasses
from typing import Self

import numpy as np

from vit_jax.data.examples import Examples
from vit_jax.datasets.copies import SKETCH, copies_among, sketches_of
from vit_jax.datasets.subjects import is_plain, possible_subjects, subject_hash, subjects_of
from vit_jax.messages import InputError, listed, say_once

_FLAGS = "--config.data.same_subjects={0} (for evaluate and report: --same-subjects={0})"


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclasses.dataclass(frozen=True)
class Matching:
    """How images are matched with a `Memory`."""

    group: str = "auto"  # `data.group`. With "none", only the very same pixels match.
    same_subjects: str = ""  # `data.same_subjects`: "yes", "no", or "" if the user has not said.
    categorical: bool = True  # Whether the labels are classes.


@dataclasses.dataclass(frozen=True)
class Memory:
    # A hash of each image's pixels, or of each source sentence.
    hashes: np.ndarray = dataclasses.field(default_factory=_no_hashes)
    subjects: np.ndarray = dataclasses.field(default_factory=_no_hashes)  # Hashes of their ids.
    sketches: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, SKETCH))
    has_gaps: bool = False  # Whether the model was also trained on examples that are not known.
    lost_subjects: bool = False  # Whether it was trained on subjects that an export left out.

    @classmethod
    def of(cls, examples: Examples, hashes: np.ndarray, how: Matching, *, sketched: bool) -> Self:
        """Remembers these examples. Sketches need one more reading of every image."""
        subjects = {
            subject_hash(header, subject)
            for header, ids in subjects_of(examples, how.group, how.categorical).items()
            for subject in set(ids.tolist()) - {""}
        }
        sketches = sketches_of(examples) if sketched else np.zeros(0, SKETCH)
        return cls(np.unique(hashes), np.array(sorted(subjects), np.uint64), sketches)

    def __bool__(self) -> bool:
        return bool(len(self.hashes)) or self.has_gaps

    def __or__(self, other: "Memory") -> "Memory":
        sketches = np.concatenate([self.sketches, other.sketches])
        return Memory(
            np.union1d(self.hashes, other.hashes),
            np.union1d(self.subjects, other.subjects),
            sketches[np.unique(sketches["hash"], return_index=True)[1]],
            self.has_gaps or other.has_gaps,
            self.lost_subjects or other.lost_subjects,
        )

    def for_export(self) -> "Memory":
        """Drops the sketches and the subjects, since an id is easily guessed from its hash."""
        lost_subjects = self.lost_subjects or bool(len(self.subjects))
        return Memory(self.hashes, has_gaps=self.has_gaps, lost_subjects=lost_subjects)

    def settled(self) -> "Memory":
        """Returns the memory once the user has said that what it lacks does not matter."""
        return dataclasses.replace(self, has_gaps=False, lost_subjects=False)

    def require_no_gaps(self, same_subjects: str) -> None:
        if self.has_gaps and same_subjects != "no":
            raise InputError(
                "The score might include images that the model was trained on. The model, or one "
                "that it builds on, is from an older release that kept no record of its training "
                "data, and that data has since moved or changed. Put that data back where it was. "
                "Or, if the training data has none of these examples or their subjects, add "
                f"{_FLAGS.format('no')}."
            )

    def recognises(self, examples: Examples, is_exact: np.ndarray, how: Matching) -> np.ndarray:
        """Says which images were trained on, are copies of such images, or show their subjects.

        `is_exact` says which of the images have one of the `hashes`.
        """
        self.require_no_gaps(how.same_subjects)
        if how.group == "none":
            return is_exact
        is_seen = is_exact.copy()
        if len(self.sketches):
            others = np.flatnonzero(~is_exact)
            is_seen[others] = copies_among(examples.take(others), self.sketches)
        if how.same_subjects == "no":
            return is_seen
        if self.lost_subjects and _names_subjects(examples, how):
            raise InputError(
                "The model is an export, or builds on one, and an export does not say which "
                "subjects it was trained on. Use the model's workdir. Or, if all the subjects in "
                f"these images are new to the model, add {_FLAGS.format('no')}."
            )
        if len(self.subjects):
            is_seen |= self._has_known_subject(examples, is_seen, how)
        return is_seen

    def _has_known_subject(
        self, examples: Examples, is_seen: np.ndarray, how: Matching
    ) -> np.ndarray:
        remembered = set(self.subjects.tolist())
        known_ids = [
            {subject for header, subject in pairs if subject_hash(header, subject) in remembered}
            for pairs in possible_subjects(examples, how.group, how.categorical)
        ]
        is_known = np.array([bool(ids) for ids in known_ids], bool)
        # A training image under a known id shows that this data numbers its subjects as that did.
        is_settled = how.same_subjects == "yes" or (is_known & is_seen).any()
        shared = sorted(set().union(*(known_ids[row] for row in np.flatnonzero(~is_seen))))
        if shared and not is_settled and all(map(is_plain, shared)):
            raise InputError(
                "The model was trained on subjects with these ids. The ids are small numbers, so "
                f"in this data they may mean other subjects:{listed(shared, 5)}\nIf they are the "
                f"same subjects, whose images then get no score, add {_FLAGS.format('yes')}. If "
                "they are other subjects, set the same flag to no."
            )
        if shared and not is_settled:
            say_once(
                f"The model was trained on other images of these subjects:{listed(shared, 5)}\n"
                f"If they are other subjects with the same ids, add {_FLAGS.format('no')}."
            )
        return is_known


def _names_subjects(examples: Examples, how: Matching) -> bool:
    subjects = subjects_of(examples, how.group, how.categorical)
    return any((ids != "").any() for ids in subjects.values())
