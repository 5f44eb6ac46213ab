"""What every HTML page shares: it escapes all text, and holds its images within itself."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vit_jax.inference.audit import Audit


def render(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("vit_jax.viz", ".")
    return jinja2.Environment(loader=loader, autoescape=True).get_template(template).render(values)


def uri(image: Figure | np.ndarray, form: str = "png") -> str:
    file = io.BytesIO()
    if isinstance(image, Figure):
        image.savefig(file, format=form, metadata={"Software": None})
    else:
        Image.fromarray(image).save(file, form)
    return f"data:image/{form};base64,{base64.b64encode(file.getvalue()).decode()}"


def small(image: Image.Image) -> str:
    """Encodes a thumbnail, for pages with hundreds of images."""
    image.thumbnail((160, 160))
    return uri(np.asarray(image), "png" if max(image.size) <= 64 else "jpeg")


# An audit's findings, in words and as a page.


MAX_SHOWN = 300  # Of each kind.
KINDS = {
    "label": (
        "Likely wrong labels",
        "A classifier that never saw these takes them for another class.",
    ),
    "duplicate": ("Copies", "Those across splits come first, since they flatter the score."),
    "outlier": ("Like no other image", "These may belong to none of the classes."),
}


def describe(finding: dict[str, Any]) -> str:
    if finding["kind"] == "label":
        return f"{finding['label']}, but looks like {finding['suggestion']}"
    if finding["kind"] == "outlier":
        return f"in {finding['label']}" if finding["label"] else "no label"
    notes = ["in another split"] if finding["across_splits"] else []
    if finding["other_label"] != finding["label"]:
        notes.append(f"labelled {finding['other_label']!r}, and not {finding['label']!r}")
    return ", ".join([f"a copy of {finding['same_as']}", *notes])


def render_audit(source: str, audit: Audit) -> str:
    return render(
        "audit.html",
        source=source,
        total=len(audit.images),
        kinds=KINDS,
        findings=audit.findings,
        most=MAX_SHOWN,
        describe=describe,
        image=lambda name: small(audit.images.read(name)),
    )
