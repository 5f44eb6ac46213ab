"""What the README shows and claims must agree with the code and with the pages of results."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vit_jax
from tests.support import ROOT
from vit_jax.models.attention import MultiHeadAttention
from vit_jax.models.blocks import Mlp
from vit_jax.models.vit import PRESETS, VisionTransformer

# A row of headline figures begins with a link to the page that has its method.
HEADLINE = re.compile(r"^\| \[[^\]]+\]\(([^)#]*results/[^)#]+)[^|]*\|(.*\*\*.*)$", re.MULTILINE)


def short_form() -> nn.Module:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    names = {"__name__": "builtins", "nn": nn, "jnp": jnp}
    names |= {"MultiHeadAttention": MultiHeadAttention, "Mlp": Mlp}
    exec(code, names)
    return names["MiniViT"]()


def under_automatic_names(params, depth):
    """Returns the package's parameters under the names that Flax gives to unnamed layers."""
    renamed = {
        "Conv_0": params["patches"],
        "cls_token": params["cls_token"],
        "positions": params["positions"],
        f"LayerNorm_{2 * depth}": params["norm"],
        "Dense_0": params["head"],
    }
    for index in range(depth):
        block = params[f"block_{index}"]
        renamed[f"LayerNorm_{2 * index}"] = block["attn_norm"]
        renamed[f"MultiHeadAttention_{index}"] = block["attn"]
        renamed[f"LayerNorm_{2 * index + 1}"] = block["mlp_norm"]
        renamed[f"Mlp_{index}"] = block["mlp"]
    return renamed


@pytest.mark.slow
def test_the_short_form_computes_what_mini_vit_does():
    model = VisionTransformer(num_classes=10, **PRESETS["mini"])
    random = np.random.default_rng(0)
    images = jnp.asarray(random.standard_normal((2, 32, 32, 3), np.float32))
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images, train=False))["params"]
    params = jax.tree.map(lambda x: jnp.float32(random.normal(0, 0.3, x.shape)), shapes)

    expected = model.apply({"params": params}, images, train=False)
    renamed = under_automatic_names(params, model.depth)
    logits = short_form().apply({"params": renamed}, images, train=False)
    np.testing.assert_allclose(logits, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["README.md", "docs/results.md"])
def test_each_headline_figure_stands_in_the_page_that_it_links_to(name):
    page = ROOT / name
    headlines = HEADLINE.findall(page.read_text(encoding="utf-8"))
    assert 1 <= len(headlines) <= 6
    for link, cells in headlines:
        source = (page.parent / link).read_text(encoding="utf-8")
        for figure in re.findall(r"\*\*(.+?)\*\*", cells):
            assert figure in source, f"{name} gives {figure}, and {link} does not."


def test_the_changelog_begins_with_the_packages_version():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    releases = re.findall(r"^## (\d\S*)", changelog, re.MULTILINE)
    assert releases[0] == vit_jax.__version__
