"""What every HTML page shares: it escapes all text, and holds its images within itself."""

import base64
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from PIL import Image

from vit_jax.data.bands import AnyImage
from vit_jax.own_code import PACKAGE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from vit_jax.labelling.audit import Audit


def render(template: str, **values: Any) -> str:
    """Fills a template, which is named from this folder or from the package's."""
    loader = jinja2.FileSystemLoader([PACKAGE / "viz", PACKAGE])
    return jinja2.Environment(loader=loader, autoescape=True).get_template(template).render(values)


def uri(image: "Figure | np.ndarray", form: str = "png") -> str:
    file = io.BytesIO()
    if isinstance(image, np.ndarray):
        Image.fromarray(image).save(file, form)
    else:
        image.savefig(file, format=form, metadata={"Software": None})
    return f"data:image/{form};base64,{base64.b64encode(file.getvalue()).decode()}"


def small(original: AnyImage, side: int = 160) -> str:
    """Encodes a thumbnail, for pages with hundreds of images."""
    image = original.convert("RGB")
    image.thumbnail((side, side))
    return uri(np.asarray(image), "png" if max(image.size) <= 64 else "jpeg")


# An audit's findings, in words and as a page.


MAX_SHOWN = 300  # The most findings of each kind on a page.
KINDS = {
    "label": (
        "Likely wrong labels",
        "A classifier that never saw these images takes them for another class. The audit cannot "
        "see a mistake that most of a class shares.",
    ),
    "less sure": (
        "Less sure",
        "The classifier prefers another class for these images too, but is often wrong.",
    ),
    "duplicate": (
        "Copies",
        "Keep the one on the right. It is the larger, or has the label that a classifier is sure "
        "of. Where a caption asks which label is right, decide that first. Those across splits "
        "come first. A likeness is the cosine of their features, and 1 is the most.",
    ),
    "outlier": (
        "Like no other image",
        "These may belong to none of the classes. Each is further from its nearest neighbours than "
        "most images are, by the number of standard deviations shown.",
    ),
}
SCORES = {
    "label": "ahead by {:.0%} in probability",
    "duplicate": "likeness {:.2f}",
    "outlier": "{:.1f} deviations further",
}


def sections(audit: "Audit") -> Iterator[tuple[str, str, list[dict[str, Any]]]]:
    """Returns each kind's name, its heading with the count, and its findings."""
    for kind, (title, _) in KINDS.items():
        found = [
            x for x in audit.findings if kind == (x["kind"] if x.get("sure", True) else "less sure")
        ]
        if kind in audit.not_checked:
            yield kind, f"{title}: not checked, since {audit.not_checked[kind]}", []
        elif found or kind != "less sure":
            yield kind, f"{title}: {len(found):,}", found


def describe(finding: dict[str, Any]) -> str:
    """Says in a few words what a finding is."""
    if finding["kind"] == "label":
        return f"{finding['label']}, but looks like {finding['suggestion']}"
    if finding["kind"] == "outlier":
        return f"in {finding['label']}" if finding["label"] else "no label"
    notes = ["in another split"] if finding["across_splits"] else []
    if finding["unclear"]:
        notes.append(f"which label is right, {finding['label']!r} or {finding['other_label']!r}?")
    elif finding["other_label"] != finding["label"]:
        notes.append(f"labelled {finding['other_label']!r}, and not {finding['label']!r}")
    own, other = ("{}x{}".format(*finding[key]) for key in ("size", "other_size"))
    return ", ".join([f"a {own} copy of {finding['same_as']} ({other})", *notes])


def render_audit(source: str, audit: "Audit") -> str:
    return render(
        "audit.html",
        source=source,
        total=len(audit.images),
        precision=audit.precision,
        kinds=KINDS,
        sections=sections(audit),
        unreadable=audit.unreadable,
        most=MAX_SHOWN,
        describe=describe,
        scored=lambda finding: SCORES[finding["kind"]].format(finding["score"]),
        image=lambda name: small(audit.images.read(name)),
    )
