"""From a folder of masks to a segmenter's own masks."""

import json
import re
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import vit_jax
from tests.support import (
    ROOT,
    TINY,
    assert_equal,
    ctrl_c_at,
    last_state,
    save,
    snapshot,
    tiny_config,
)
from vit_jax import InputError
from vit_jax.data.cropping_loader import CroppingLoader
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.segmentation.confusion import Confusion
from vit_jax.segmentation.meaning import Meaning
from vit_jax.training.build import prepare

PAINTS = np.array([[30, 30, 220], [30, 220, 30], [220, 30, 30]])
NAMES = ["blue", "<b>green</b>", "red"]
SCRATCH = {"task": "segmentation", "data.image_size": 16, "train.epochs": 20}
SCRATCH |= {"train.eval_every_epochs": 0, "train.checkpoint_every": 1000, "train.batch_size": 4}


def painting(seed, size=(24, 36), cell=12):
    """Squares of three colours, and their mask."""
    random = np.random.default_rng(seed)
    coarse = random.integers(3, size=[-(-side // cell) for side in size], dtype="B")
    mask = np.kron(coarse, np.ones((cell, cell), "B"))[: size[0], : size[1]]
    return Image.fromarray(np.uint8(PAINTS[mask] + random.integers(-25, 25, (*size, 3)))), mask


@pytest.fixture(scope="module")
def paintings(tmp_path_factory):
    return write_paintings(tmp_path_factory.mktemp("paintings"))


def write_paintings(root):
    (root / "classes.txt").write_text("\n".join(NAMES))
    for number in range(16):
        split, size = ("train", (24, 36)) if number < 12 else ("test", (24 + number, 36))
        image, mask = painting(number, size)
        mask[:2] = 255
        save(image, root / split / f"images/{number}.png")
        save(Image.fromarray(mask), root / split / f"masks/{number}.png")
    return root


@pytest.fixture(scope="module")
def segmenter(paintings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmenter")
    vit_jax.train(tiny_config(paintings, SCRATCH), folder)
    return folder


def frozen(start, source, **keys):
    keys = {"init_from": start, "data.source": source, "data.image_size": 16} | keys
    return vit_jax.load_config(
        "segmentation", keys | {"train.steps": 80, "runtime.tensorboard": False}
    )


def test_the_miou_is_that_of_the_written_masks_at_their_own_size(
    segmenter, paintings, tmp_path, cli
):
    words = "predict", segmenter, paintings / "test/images", f"--out={tmp_path}", "--overlay"
    status, output, _ = cli(*words, "--json")
    assert (status, len(output.splitlines()), len(list(tmp_path.glob("overlays/*")))) == (0, 4, 4)
    true, given = (
        np.concatenate([Image.open(folder / f"{n}.png") for n in range(12, 16)])
        for folder in (paintings / "test/masks", tmp_path)
    )
    expected = jaccard_score(true[true != 255], given[true != 255], average=None)
    scores = json.loads(cli("evaluate", segmenter, "--json")[1])
    assert [scores["per_class"][name]["iou"] for name in NAMES] == pytest.approx(expected)
    results = json.loads((segmenter / "results.json").read_text())
    assert results["test_miou"] == pytest.approx(expected.mean(), abs=1e-3) == scores["miou"]
    assert expected.mean() > 0.65
    palette = Image.open(tmp_path / "12.png").getpalette()
    assert palette[:9] == np.ravel(vit_jax.load(segmenter).class_colours).tolist()


def test_an_interrupted_predict_finishes_the_rest(segmenter, paintings, tmp_path, cli):
    images = shutil.copytree(paintings / "test/images", tmp_path / "images")
    words = "predict", segmenter, images, f"--out={images}/found", "--overlay", "--json"
    _, output, _ = cli(*words)
    whole = snapshot(images)
    for name in ("13.png", "overlays/13.jpg", "overlays/15.jpg"):
        (images / "found" / name).unlink()
    kept = (images / "found/12.png").stat().st_mtime_ns
    assert cli(*words)[:2] == (0, output)
    assert snapshot(images) == whole
    assert (images / "found/12.png").stat().st_mtime_ns == kept


@pytest.mark.parametrize("changed", ["found/12.png", "images/12.png"])
def test_predict_keeps_no_mask_of_another_origin(changed, segmenter, paintings, tmp_path, cli):
    save(painting(12)[0], tmp_path / "images/12.png")
    words = "predict", segmenter, tmp_path / "images", f"--out={tmp_path}/found"
    assert cli(*words)[0] == 0
    save(painting(50)[0], tmp_path / changed)
    before = snapshot(tmp_path)
    status, _, message = cli(*words)
    assert (status, "exist already" in message) == (2, True)
    assert snapshot(tmp_path) == before


def test_a_far_larger_image_is_refused_until_large_says_how_to_read_it(segmenter, tmp_path, cli):
    save(painting(1)[0], tmp_path / "images/usual.png")
    image, mask = painting(99, (130, 171), cell=24)
    save(image, tmp_path / "images/mosaic.png")
    words = "predict", segmenter, tmp_path / "images", f"--out={tmp_path}/found"
    status, _, message = cli(*words)
    assert (status, "--large=whole" in message, "--large=tiles" in message) == (2, True, True)
    assert [file.name for file in tmp_path.glob("found/*")] == ["usual.png"]
    assert cli(*words, "--large=tiles")[0] == 0
    assert (np.asarray(Image.open(tmp_path / "found/mosaic.png")) == mask).mean() > 0.9
    assert cli(*words, "--large=whole")[0] == 2  # The mask that is there was made in tiles.


def test_large_whole_gives_the_mask_of_the_same_view(segmenter):
    image, _ = painting(7)
    photograph = image.resize((360, 240), Image.Resampling.NEAREST)
    with pytest.raises(InputError, match="large="):
        vit_jax.load(segmenter).predict(photograph)
    model = vit_jax.load(segmenter, large="whole")
    assert (model.predict(photograph).mask[5::10, 5::10] == model.predict(image).mask).mean() > 0.95


def test_evaluate_matches_another_sources_classes_by_name(segmenter, paintings, tmp_path):
    data = shutil.copytree(paintings / "test", tmp_path / "data")
    for file in data.glob("masks/*"):
        mask = np.asarray(Image.open(file))
        Image.fromarray(np.where(mask == 255, mask, (mask + 1) % 3)).save(file)
    (data / "classes.txt").write_text("\n".join([NAMES[2], *NAMES[:2]]))
    model = vit_jax.load(segmenter)
    assert model.evaluate(data)["per_class"] == model.evaluate()["per_class"]
    (data / "classes.txt").write_text("\n".join(["pink", *NAMES[:2]]))
    with pytest.raises(InputError, match="not trained on:\n  pink"):
        model.evaluate(data)


def test_the_images_in_which_a_class_is_missed_or_falsely_found_are_counted():
    true = np.array([[0, 1, 1], [0, 1, 1], [0, 0, 0], [0, 0, -1], [0, 1, 0]])
    predicted = np.array([[0, 1, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1]])
    meaning = Meaning(["sound", "crack"], {0: 0, 1: 1}, {}, [], are_soft=False)
    crack = Confusion.of(zip(true, predicted, strict=True), meaning).details("abcde")["per_class"][
        "crack"
    ]
    assert (crack["images"], crack["missed"], crack["falsely_found"]) == (3, 2, 1)


def test_evaluate_prints_those_counts(segmenter, cli):
    row = vit_jax.load(segmenter).evaluate()["per_class"]["red"]
    counts = rf"{row['images']} +{row['missed']} +{row['falsely_found']}  red"
    assert re.search(rf"missed in  falsely found in(?s:.*) {counts}", cli("evaluate", segmenter)[1])


@pytest.mark.slow
def test_50_megapixels_take_little_memory(segmenter):
    model = vit_jax.load(segmenter, large="tiles")
    model.task.tile, model.task.largest = [500, 500], 500 * 500
    image = Image.fromarray(np.uint8(PAINTS)[None]).resize((8160, 6120), Image.Resampling.NEAREST)
    tracemalloc.start()
    found = model.predict(image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * found.mask.nbytes
    assert found.mask[3000, 1000::3000].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_frozen_features_are_computed_once_and_then_fine_tuned(
    trained, paintings, tmp_path, monkeypatch
):
    results = vit_jax.train(frozen(trained, paintings), tmp_path / "frozen")
    model = vit_jax.load(tmp_path / "frozen")
    assert model.preprocessing.size == (12, 20)
    assert model.evaluate()["miou"] == pytest.approx(results["test_miou"], abs=0.01)
    assert results["test_miou"] > 0.7
    kernel = vit_jax.load(trained).weights["params/patches/kernel"]
    assert_equal(model.weights["params/backbone/patches/kernel"], kernel)
    with monkeypatch.context() as patch:
        patch.setattr(ImageRunner, "batches", None)
        vit_jax.train(frozen(trained, paintings, seed=1), tmp_path / "again")

    keys = {"init_from": tmp_path / "frozen", "data.source": paintings, "data.image_size": 16}
    keys |= {"transfer.freeze_blocks": 0, "train.steps": 6, "runtime.remat": True}
    tuned = vit_jax.train(vit_jax.load_config("segmentation_finetune", keys), tmp_path / "tuned")
    assert tuned["start_test_miou"] == pytest.approx(results["test_miou"], abs=0.01)
    assert (
        vit_jax.load(tmp_path / "tuned").weights["params/backbone/patches/kernel"] != kernel
    ).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "swin.py:Swin", "mixer.py:Mixer"])
def test_any_backbone_will_do(name, paintings, tmp_path):
    keys = {key: x for key, x in (TINY | SCRATCH).items() if not key.startswith("model.")}
    keys |= {"data.source": paintings, "model.name": f"{ROOT}/examples/{name}"}
    keys |= {"model.name": name, "stem.channels": 8} if name == "resnet" else {}
    keys |= {"init.positions": "random", "init.attention": "random"} if name == "resnet" else {}
    assert vit_jax.train(vit_jax.load_config("mini_vit", keys), tmp_path)["test_miou"] > 0.6


def test_a_subclass_gets_its_crops_from_the_whole_image_too(paintings, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("from vit_jax.tasks import Segmentation\nclass Mine(Segmentation): pass\n")
    keys = SCRATCH | {"augment.crop_area": 0.2, "task": f"{file}:Mine"}
    assert isinstance(prepare(tiny_config(paintings, keys)).loader, CroppingLoader)


def test_the_hosts_crops_cut_the_mask_too(paintings):
    keys = SCRATCH | {"augment.crop_area": 0.2}
    loader = prepare(tiny_config(paintings, keys)).loader
    assert isinstance(loader, CroppingLoader)
    batch = loader.batch(0, np.arange(4))
    known = batch["targets"] >= 0
    assert (2 - batch["pixels"].argmax(axis=-1) == batch["targets"])[known].mean() > 0.97


@pytest.mark.slow
def test_changed_masks_are_changed_data_and_moved_ones_are_not(paintings, tmp_path):
    data, keys = shutil.copytree(paintings, tmp_path / "data"), SCRATCH | {"train.epochs": 2}
    vit_jax.train(tiny_config(data, keys), tmp_path / "straight")
    with ctrl_c_at(2):
        vit_jax.train(tiny_config(data, keys), tmp_path / "run")
    data = data.rename(tmp_path / "moved")
    vit_jax.train(tiny_config(data, keys), tmp_path / "run")
    assert_equal(last_state(tmp_path / "run"), last_state(tmp_path / "straight"))
    shutil.copy(data / "train/masks/1.png", data / "train/masks/0.png")
    with pytest.raises(InputError, match="train data"):
        vit_jax.train(tiny_config(data, keys), tmp_path / "run")


def test_a_table_keeps_subjects_together_and_a_wrong_size_is_named(paintings, tmp_path):
    data = shutil.copytree(paintings, tmp_path / "data")
    rows = [f"train/images/{n}.png,train/masks/{n}.png,p{n // 2}" for n in range(12)]
    (data / "all.csv").write_text("\n".join(["path,mask,patient_id", *rows]))
    splits = prepare(tiny_config(data / "all.csv", SCRATCH)).data.splits
    train, val = (set(splits[x].examples.columns["subject:patient_id"]) for x in ("train", "val"))
    assert val and not train & val
    save(Image.new("L", (24, 36)), data / "test/masks/13.png")
    with pytest.raises(InputError, match=r"13\.png is 24 wide and 36 high"):
        prepare(tiny_config(data, SCRATCH))


@pytest.mark.slow
def test_the_report_and_the_export(segmenter, paintings, tmp_path, cli):
    status, _, messages = cli("report", segmenter, f"--out={tmp_path}/report.html")
    assert (status, "left out" in messages) == (0, False)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count('alt="The prediction"') == 4
    assert "&lt;b&gt;green" in page and NAMES[1] not in page
    assert "missed in" in page
    for colour in vit_jax.load(segmenter).class_colours:
        assert f"color: #{bytes(colour).hex()}" in page
    assert cli("export", segmenter, "--format=safetensors", f"--out={tmp_path}/export")[0] == 0
    image = paintings / "test/images/12.png"
    assert_equal(*(vit_jax.load(x).predict(image).mask for x in (segmenter, tmp_path / "export")))


@pytest.mark.slow
def test_the_onnx_snippet_gives_our_mask(segmenter, paintings, tmp_path, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert cli("export", segmenter, "--format=onnx", f"--out={tmp_path}/x.onnx")[0] == 0
    about = onnxruntime.InferenceSession(tmp_path / "x.onnx").get_modelmeta().custom_metadata_map
    image = shutil.copy(paintings / "test/images/12.png", tmp_path)
    subprocess.run([sys.executable, "-c", about["snippet"], image], cwd=tmp_path, check=True)
    ours = vit_jax.load(segmenter).predict(image).mask
    assert (np.asarray(Image.open(f"{image}.mask.png")) == ours).mean() > 0.999
