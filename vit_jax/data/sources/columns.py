"""Which columns of a table hold the labels, the splits and the subjects."""

from vit_jax.data.sources.table import ACCEPTED, flagged_split, marks_of, mostly_marks, splits_in

__all__ = ["ACCEPTED", "flagged_split", "marks_of", "mostly_marks", "splits_in"]
