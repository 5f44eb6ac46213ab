"""The page of `explain`: its numbers here, and what a reader gets of them in a real browser."""

import base64
import functools
import json
import re
import zlib

import jax
import numpy as np
import pytest
from scipy import special

from tests.viz.test_explain import PIXELS, random_model
from vit_jax.messages import InputError
from vit_jax.models import Attention, ConvStem, EncoderBlock, ModernViT, ResNet, ViT
from vit_jax.viz.tour import page as packing
from vit_jax.viz.tour.images import image_page

VIT = ViT(2, patch_size=4, width=8, depth=2, num_heads=2)
HOSTILE = "</script><img src=x onerror=alert(1)> & {{ 7 }}"


def unpacked(tree):
    def array(fields):
        if "packed" not in fields:
            return fields
        planes = np.frombuffer(zlib.decompress(base64.b64decode(fields["packed"])), np.uint8)
        return planes.reshape(4, -1).T.copy().view("<f4").reshape(fields["shape"])

    return json.loads(tree, object_hook=array)


def data_in(page):
    return unpacked(re.search(r'id="data">(.*?)</script>', page)[1])


def forward(model, pixels):
    """Probabilities, and what Flax itself records of each block's attention."""
    options = {"train": False, "capture_intermediates": True}
    images = model.preprocessing.normalize(pixels[None])
    logits, seen = jax.jit(lambda x: model.module.apply(model.variables, x, **options))(images)
    blocks = [seen["intermediates"][f"block_{n}"]["attn"] for n in range(model.module.depth)]
    return special.softmax(logits[0]), jax.device_get(blocks)


def vectors(block, name, heads=2):
    (tokens,) = block[name]["__call__"][0]
    return tokens.reshape(len(tokens), heads, -1).swapaxes(0, 1)


def test_the_page_holds_the_models_numbers_and_keeps_names_as_text():
    model = random_model(VIT)
    model.class_names = [HOSTILE, "b"]
    page = image_page(model, HOSTILE, [(HOSTILE, PIXELS)])
    assert "<img src=x" not in page
    (case,), (chances, blocks) = data_in(page)["cases"], forward(model, PIXELS)
    assert case["name"] == HOSTILE and HOSTILE in case["classes"]
    np.testing.assert_allclose(case["values"][-1], np.sort(chances)[::-1], atol=1e-5)
    for layer, block in zip(case["layers"], blocks, strict=True):
        np.testing.assert_allclose(layer["weights"], block["attention"][0][0], atol=1e-5)
        np.testing.assert_allclose(layer["query"], vectors(block, "query"), atol=1e-5)
        assert layer["plain"]
    positions = model.weights["params/positions"][0, 1:]
    np.testing.assert_allclose(case["positions"], positions, atol=1e-5)

    early = random_model(VIT)
    early.module = VIT.clone(depth=1)
    top = np.argsort(-chances)
    np.testing.assert_allclose(case["values"][1], forward(early, PIXELS)[0][top], atol=1e-5)


@pytest.mark.parametrize("bits", [23, 10, 5])
def test_packing_rounds_no_more_than_it_says(bits):
    array = np.random.default_rng(0).normal(size=(40, 500)).astype("f")
    text = json.dumps(packing.packed(array, bits))
    assert np.abs(unpacked(text) / array - 1).max() <= 2.0 ** -(bits + 1) * (bits < 23)
    assert len(text) < array.size * (bits + 4) / 6 * 1.1


def test_past_its_size_a_page_keeps_fewer_digits_then_fewer_layers_then_refuses():
    assert packing.budget_that_fits(40_000, 4).notes == []
    rounded = packing.budget_that_fits(600_000, 12)
    assert (rounded.bits, len(rounded.layers), "0.39%" in rounded.notes[0]) == (7, 12, True)
    fewer = packing.budget_that_fits(3_000_000, 12, wanted=3)
    assert fewer.layers == [0, 3, 11] and "layer 0, 3, 11 only" in fewer.notes[1]
    with pytest.raises(InputError, match="would not fit"):
        packing.budget_that_fits(2 * 10**7, 12)


@pytest.mark.slow
def test_a_page_that_turns_out_too_large_loses_a_layer(monkeypatch):
    def page():
        return image_page(random_model(VIT), "A", [("a", PIXELS)], layer=0)

    monkeypatch.setattr("vit_jax.viz.tour.page.MEGABYTES", (len(page().encode()) - 1) / 1e6)
    data = data_in(smaller := page())
    assert (data["model"]["layers"], len(data["cases"][0]["layers"])) == ([0], 1)
    assert "layer 0 only" in smaller


def test_the_command_refuses_several_images_in_one_figure(cli, trained, colours, tmp_path):
    two = [colours / f"test/red/{n}.png" for n in range(2)]
    assert "You gave 2" in cli("explain", trained, *two, f"--out={tmp_path}/a.png")[2]


class Squared(Attention):
    def attend(self, query, key, value, mask, *, train):
        weights = jax.nn.softmax(jax.numpy.einsum("bqhd,bkhd->bhqk", query, key) ** 2)
        self.sow("intermediates", "attention", weights)
        return jax.numpy.einsum("bhqk,bkhd->bqhd", weights, value)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page on a narrow screen. An error, a dialog or a request fails the test."""
    trouble = []

    def open_page(html, scripted=True):
        (file := tmp_path / "page.html").write_text(html, encoding="utf-8")
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.on(
            "request", lambda x: x.url.startswith(("data:", file.as_uri())) or trouble.append(x)
        )
        page.goto(file.as_uri())
        if scripted:
            page.wait_for_selector("body[data-ready]", timeout=120_000)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        return page

    yield open_page
    assert not trouble


def shown(page, selector):
    return float(page.inner_text(selector).replace("\N{MINUS SIGN}", "-").rstrip("%"))


@pytest.mark.slow
def test_a_reader_gets_the_models_numbers_by_menu_pointer_and_keyboard(visit):
    model, other = random_model(VIT), PIXELS[::-1].copy()
    model.class_names = [HOSTILE, "b"]
    page = visit(image_page(model, "A", [(HOSTILE, PIXELS), ("other", other)]))
    assert HOSTILE in page.inner_text("#cases") and HOSTILE in page.inner_text("#answer")

    def expect(pixels, layer, head, query, key):
        chances, blocks = forward(model, pixels)
        q, k = (vectors(blocks[layer], name)[head] for name in ("query", "key"))
        weight = blocks[layer]["attention"][0][0, head, query, key]
        assert shown(page, ".weight") == pytest.approx(weight, rel=1e-3)
        assert shown(page, ".score") == pytest.approx(q[query] @ k[key] / 2, rel=1e-3)
        first = [shown(page, f".pair tbody tr:first-child td:nth-child({n})") for n in (2, 3)]
        assert first == pytest.approx([q[query, 0], k[key, 0]], rel=1e-3)
        best = shown(page, "#answer tr:nth-child(2) td:last-child")
        assert best == pytest.approx(100 * chances.max(), abs=0.06)

    for name, value in {"layer": 0, "head": 1, "query": 0, "key": 3}.items():
        page.select_option(f"#attention [name={name}]", str(value))
    expect(PIXELS, 0, 1, 0, 3)
    queries, keys = page.locator("#attention .grid").all()
    queries.hover(position={"x": 275, "y": 5})
    expect(PIXELS, 0, 1, 4, 3)
    page.mouse.move(0, 0)
    expect(PIXELS, 0, 1, 0, 3)
    queries.click(position={"x": 5, "y": 5})
    page.mouse.move(0, 0)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowLeft")
    assert keys.evaluate("grid => grid === document.activeElement")
    expect(PIXELS, 0, 1, 5, 2)
    page.get_by_label("other").check()
    expect(other, 0, 1, 5, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "stages", "words"),
    [
        (ModernViT(2, 4, 8, 1, 2, positions="relative", registers=2), 8, "Bias for their offset"),
        (
            ModernViT(2, 4, 8, 1, 2, positions="rope", pool="attention"),
            8,
            "rotated by their positions",
        ),
        (VIT.clone(stem=ConvStem((4,), (0,)), patch_size=2, distill_token=True), 8, "convolutions"),
        (VIT.clone(block_cls=functools.partial(EncoderBlock, attention_cls=Squared)), 8, "changed"),
        (VIT.clone(num_classes=0, pool="cls+mean"), 6, "also reads the mean"),
        (ResNet(2, ConvStem((4,), (0,))), 2, "has only its answer"),
    ],
    ids=["relative", "rope", "hybrid", "edited", "headless", "resnet"],
)
def test_each_kind_of_model_gets_a_page_that_is_true_of_it(visit, module, stages, words):
    model = random_model(module)
    page = visit(image_page(model, "A", [("a", PIXELS)]))
    text = page.inner_text("body")
    assert (page.locator("nav a").count(), words in text) == (stages, True)
    assert ("has been changed" in text) == (words == "changed")
    assert "NaN" not in text and "undefined" not in text


@pytest.mark.slow
def test_the_focus_follows_a_link_to_its_stage_for_the_second_image_too(visit):
    page = visit(image_page(random_model(VIT), "A", [("a", PIXELS[::-1].copy()), ("b", PIXELS)]))
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    page.press("nav a:last-child", "Enter")
    page.wait_for_selector("nav [aria-current]:has-text('Evidence')")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.closest('section').id") == "evidence"
    assert page.url.endswith("#evidence/2")


@pytest.mark.slow
def test_the_report_opens_with_all_its_images(visit, cli, trained, tmp_path):
    assert cli("report", trained, f"--out={tmp_path}/a.html")[0] == 0
    page = visit((tmp_path / "a.html").read_text(), scripted=False)
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert widths and all(widths)
    results = json.loads((trained / "results.json").read_text())
    assert f"{results['parameters']:,}" in page.inner_text("body")


def test_a_rounded_page_keeps_the_bits_that_its_weights_need():
    query, key = 6 * np.random.default_rng(0).normal(size=(2, 2, 40, 16)).astype("f")
    weights = special.softmax(query @ key.mT / 4 - 1e4 * np.triu(np.ones((40, 40)), 20), axis=-1)
    layer = packing.layer_of(np.float32(weights), {"query": query, "key": key})
    found = unpacked(json.dumps(packing.packed_layer(layer, 5)))
    scores = np.where(found["mask"], found["query"] @ found["key"].mT / 4, -np.inf)
    np.testing.assert_allclose(special.softmax(scores, axis=-1), weights, 1 / 63, 1e-11)
    assert "weights" not in found and (found["query"] != query).any()


@pytest.mark.slow
def test_a_rounded_page_computes_its_weights_and_keeps_the_readers_place(visit, monkeypatch):
    monkeypatch.setattr(packing, "_BITS", (5,))
    model = random_model(VIT.clone(positions="relative"))
    page = visit(image_page(model, "A", [("a", PIXELS[::-1].copy()), ("b", PIXELS)]))

    def place():
        page.wait_for_selector("body[data-ready]")
        page.wait_for_timeout(300)
        return page.inner_text("nav [aria-current]"), page.input_value("nav select")

    page.click("nav >> text=Blocks")
    page.select_option("nav select", "b")
    query, key = (int(page.input_value(f"#attention [name={x}]")) for x in ("query", "key"))
    weight = forward(model, PIXELS)[1][1]["attention"][0][0, 0, query, key]
    assert shown(page, ".weight") == pytest.approx(weight, rel=1 / 60)
    page.click("nav >> text=Probabilities")
    answer = page.locator("#answer tr:nth-child(2) td:last-child").bounding_box()
    assert answer["x"] + answer["width"] <= 360
    page.click("nav >> text=Evidence")
    page.reload()
    assert place() == ("8. Evidence", "b")
    page.go_back()
    assert place() == ("7. Probabilities", "b")
    page.keyboard.press("Tab")
    for _ in range(12):
        page.keyboard.press("Shift+Tab")
        is_clear = (
            "x => x.closest('nav') || x === document.body || x.getBoundingClientRect().top > 44"
        )
        assert page.evaluate(f"!!({is_clear})(document.activeElement)")
