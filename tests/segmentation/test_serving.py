"""`serve` with a segmenter, on loopback."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.app.conftest import start, tab  # noqa: F401
from tests.support import ROOT
from vit_jax.app import serve


@pytest.mark.slow
def test_a_segmenter_gives_its_mask(start, tab, colours):  # noqa: F811
    file = colours / "test/blue/0.png"
    model = vit_jax.load(ROOT / "tests/fixtures/format_3/masks", batch_size=1)
    client = start(serve.serving_app(model, "masks"))
    found = client.post("/predict", data=file.read_bytes()).json()
    mask = Image.open(io.BytesIO(base64.b64decode(found["mask"])))
    np.testing.assert_array_equal(mask, model.predict(file).mask)
    page = tab(client.address)
    page.set_input_files("#file", file)
    swatch = page.wait_for_selector(f"tr:has-text('{found['labels'][0]}') [aria-hidden]")
    colour = tuple(model.class_colours[model.class_names.index(found["labels"][0])])
    assert swatch.evaluate("swatch => swatch.style.color") == f"rgb{colour}"
