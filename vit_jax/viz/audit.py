"""An audit's findings, in words and as a page."""

from typing import Any

from vit_jax.curation.audit import Audit
from vit_jax.viz.pages import render, small

MOST_SHOWN = 300  # Of each kind.
KINDS = {
    "label": (
        "Likely wrong labels",
        "A classifier that never saw these takes them for another class.",
    ),
    "duplicate": ("Copies", "Those across splits come first, since they flatter the score."),
    "outlier": ("Like no other picture", "These may belong to none of the classes."),
}


def describe(finding: dict[str, Any]) -> str:
    if finding["kind"] == "label":
        return f"{finding['label']}, but looks like {finding['suggestion']}"
    if finding["kind"] == "outlier":
        return f"in {finding['label']}" if finding["label"] else "no label"
    notes = ["in another split"] * finding["across_splits"]
    if finding["other_label"] != finding["label"]:
        notes.append(f"labelled {finding['other_label']!r}, and not {finding['label']!r}")
    return ", ".join([f"a copy of {finding['same_as']}", *notes])


def render_audit(source: str, audit: Audit) -> str:
    return render(
        "audit.html",
        source=source,
        total=len(audit.pictures),
        kinds=KINDS,
        findings=audit.findings,
        most=MOST_SHOWN,
        describe=describe,
        picture=lambda name: small(audit.pictures.read(name)),
    )
