"""What every HTML page shares: it escapes all text, and holds its pictures within itself."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image


def render(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("vit_jax.viz", ".")
    return jinja2.Environment(loader=loader, autoescape=True).get_template(template).render(values)


def uri(picture: Figure | np.ndarray, form: str = "png") -> str:
    file = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(file, format=form, metadata={"Software": None})
    else:
        Image.fromarray(picture).save(file, form)
    return f"data:image/{form};base64,{base64.b64encode(file.getvalue()).decode()}"


def small(picture: Image.Image) -> str:
    """For pages with hundreds of pictures."""
    picture.thumbnail((160, 160))
    return uri(np.asarray(picture), "png" if max(picture.size) <= 64 else "jpeg")
