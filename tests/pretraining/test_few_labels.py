"""Tasks that train on images without labels: mae, simclr and semi_supervised."""

import itertools
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import unflatten_dict
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

import vit_jax
from tests.support import (
    assert_close,
    assert_equal,
    ctrl_c_at,
    last_state,
    logged,
    random_variables,
    splits_of,
    tiny_config,
    tiny_flags,
    write_colours,
)
from vit_jax.data.examples import NO_LABEL
from vit_jax.data.strong_augment import recoloured
from vit_jax.inference import neighbours
from vit_jax.messages import InputError
from vit_jax.models import ViT
from vit_jax.pretraining.semi_supervised import SemiSupervised
from vit_jax.tasks.mae import Mae
from vit_jax.tasks.simclr import Simclr
from vit_jax.training.build import prepare
from vit_jax.training.state import HELPER

SMALL = {
    "mae": {"loss.decoder_heads": 1, "loss.decoder_depth": 1, "loss.mask_ratio": 0.5},
    "simclr": {"loss.hidden": 8, "loss.projection": 4, "augment.colour_jitter": 0.1},
    "semi_supervised": {"data.labelled": 6, "loss.threshold": 0.4, "loss.mixup_alpha": 0.75},
}


def config_of(task, source, overrides=None):
    return tiny_config(source, {"task": task} | SMALL[task] | (overrides or {}))


def partly_labelled(source, **data):
    config = config_of("simclr", source, {f"data.{key}": x for key, x in data.items()})
    return splits_of(config, False, "optional")


@pytest.fixture(scope="module")
def pretrained(colours, tmp_path_factory):
    vit_jax.train(config_of("mae", colours), folder := tmp_path_factory.mktemp("mae"))
    return folder


def test_the_result_is_an_ordinary_model_without_its_decoder(pretrained, colours, tmp_path, cli):
    model, image = vit_jax.load(pretrained), colours / "test/red/0.png"
    assert not [name for name in model.weights if HELPER in name or "head" in name]
    assert model.embed(image).shape == (16,)
    assert model.evaluate()["knn_accuracy"] == logged(pretrained)[-1]["test_knn_accuracy"] == 1
    assert cli("export", pretrained, "--format=safetensors", f"--out={tmp_path}/export")[0] == 0
    assert cli("explain", pretrained, image, f"--out={tmp_path}/seen.png")[0] == 0

    keys = {"data.source": str(colours), "data.image_size": 8, "runtime.tensorboard": False}
    keys |= {"init_from": str(tmp_path / "export")}
    results = vit_jax.train(vit_jax.load_config("linear_probe", keys), tmp_path / "probe")
    assert results["test_accuracy"] == 1


@pytest.mark.slow
def test_the_report_shows_reconstructions(pretrained, tmp_path, cli):
    assert cli("report", pretrained, f"--out={tmp_path}/report.html")[0] == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(f"<h3>{x}" in page for x in ("Originals", "What the encoder", "Reconstructions"))


@pytest.mark.slow
@pytest.mark.parametrize("task", SMALL)
def test_a_stopped_and_streamed_run_ends_with_the_same_bits(task, colours, tmp_path):
    vit_jax.train(config_of(task, colours), tmp_path / "straight")
    config = config_of(task, colours, {"runtime.stream": "always"})
    with ctrl_c_at(4):
        vit_jax.train(config, tmp_path / "stopped")
    vit_jax.train(config, tmp_path / "stopped")
    assert_equal(last_state(tmp_path / "stopped"), last_state(tmp_path / "straight"))


@pytest.mark.slow
def test_pretraining_starts_from_a_model_on_a_flat_folder(trained, colours, tmp_path):
    keys = {"task": "simclr", "init_from": str(trained), "data.image_size": 8, "train.epochs": 1}
    keys |= {"data.source": str(colours / "train/red"), "transfer.lora_rank": 0}
    vit_jax.train(vit_jax.load_config("finetune", keys | {"augment.crop_padding": 1}), tmp_path)
    before, after = (vit_jax.load(run).weights for run in (trained, tmp_path))
    assert before.keys() - after.keys() == {"params/head/kernel", "params/head/bias"}
    assert 0 < max(np.abs(x - before[name]).max() for name, x in after.items()) < 0.01


def test_mae_paints_from_the_visible_patches_alone():
    task, vit = Mae(decoder_heads=1, decoder_depth=1), ViT(0, 2, 8, 1, 2)
    images = np.random.default_rng(0).normal(size=(1, 4, 8, 3)).astype("f")
    decoder = task.helper(vit, (4, 8))
    inputs = np.ones((1, 2, 8), "f"), np.ones((1, 2), int)
    helper = decoder.bind(random_variables(decoder, *inputs, pixels=12))
    model = vit.bind(random_variables(vit, images, train=False))
    keys = jax.random.split(jax.random.key(0), 1)

    def paint(images):
        outputs = task.forward(model, {"images": images, "keys": keys, "helper": helper})
        return outputs[0].sum(), outputs

    reach, (painted, true, hidden) = jax.jit(jax.grad(paint, has_aux=True))(images)
    read = np.abs(reach).reshape(2, 2, 4, 6).sum(axis=(1, 3)).ravel() > 0
    assert read.sum() == 2
    np.testing.assert_array_equal(read, hidden[0] == 0)
    np.testing.assert_array_equal(true[0, 5], images[0, 2:, 2:4].ravel())
    targets = [(x - x.mean()) / np.sqrt(x.var() + 1e-4) for x in np.array(true[0])[~read]]
    expected = np.mean((np.array(painted[0])[~read] - targets) ** 2)
    assert_close(task.loss((painted, true, hidden), None)["loss"], np.float32([expected]))


def test_mae_refuses_a_model_that_sees_hidden_pixels(colours):
    with pytest.raises(InputError, match="hidden pixels would be seen"):
        prepare(config_of("mae", colours, {"model.patch_overlap": 1}))


def test_simclr_loss_is_optax_ntxent():
    views = np.random.default_rng(0).normal(size=(2, 7, 5)).astype("f")
    expected = optax.losses.ntxent(np.concatenate(views), np.tile(np.arange(7), 2), 0.2)
    assert_close(Simclr(temperature=0.2).loss(tuple(views), None)["loss"].mean(), expected)


@pytest.mark.parametrize(
    ("devices", "accumulate"), [(3, 2), pytest.param(1, 1, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_simclr_gradient_is_that_of_one_plain_pass(devices, accumulate, colours):
    keys = {"runtime.devices": devices, "train.accumulate": accumulate, "train.epochs": 1}
    keys |= {"optimizer.name": "sgd", "optimizer.learning_rate": 1.0}
    keys |= {"optimizer.schedule": "constant", "optimizer.warmup_epochs": 0}
    keys |= {"optimizer.clip_norm": 0, "optimizer.momentum": 0}
    keys |= {"optimizer.weight_decay": 0, "augment.colour_jitter": 0, "augment.crop_padding": 0}
    experiment = prepare(config_of("simclr", colours, keys | {"augment.flip": "alternate"}))
    state, model = experiment.step.initial_state(), experiment.model
    before, (batch,) = jax.tree.map(np.array, state.params), experiment.batches(range(1))
    pixels = np.array(batch["pixels"])[np.array(batch["example_mask"])]
    assert len(pixels) == 10

    def plain(flat):
        params = unflatten_dict(flat, sep="/")["params"]
        head = params.pop(HELPER)
        images = experiment.data.preprocessing.normalize(
            np.concatenate([pixels, pixels[:, :, ::-1]])
        )
        features = model.module.apply({"params": params}, images, train=False)
        projected = experiment.helper.apply({"params": head}, features)
        return optax.losses.ntxent(projected, np.tile(np.arange(10), 2), 0.5)

    expected = jax.jit(jax.grad(plain))(before)
    after = experiment.step(state, batch)[0].params
    assert max(np.abs(x).max() for x in expected.values()) > 1e-2
    assert_close(jax.tree.map(np.subtract, before, after), expected, 2e-4)


def test_only_sure_guesses_count():
    logits, guessed = np.log([[0.2, 0.8], [0.5, 0.5]]), np.float32([[1, 0], [1, 0]])
    outputs = np.zeros((2, 2)), logits, guessed, np.array([True, False]), np.zeros(2)
    loss = SemiSupervised(weight=3).loss(outputs, np.eye(2))["loss"]
    assert_close(loss, np.log(2) + np.array([-3 * np.log(0.2), 0]))


@pytest.mark.parametrize(("decay", "sure_share"), [(0.9, 1), (0.0, 0)])
@pytest.mark.slow
def test_the_moving_average_guesses_if_there_is_one(decay, sure_share, colours):
    keys = {"train.ema_decay": decay, "loss.threshold": 0.99}
    experiment = prepare(config_of("semi_supervised", colours, keys))
    state, (batch,) = experiment.step.initial_state(), experiment.batches(range(1))
    certain = np.float32([50, 0, 0])
    ema = {name: x + certain if name == "params/head/bias" else x for name, x in state.ema.items()}
    metrics = experiment.step(state.replace(ema=jax.tree.map(jax.numpy.copy, ema)), batch)[1]
    assert metrics["sure_share"].compute() == sure_share


def test_the_view_for_the_guess_is_only_shifted_and_flipped(colours):
    keys = {"augment.crop_padding": 1, "augment.flip": "alternate", "augment.fill": "mirror_grey"}
    keys |= {"augment.erase_probability": 1.0, "augment.colour_jitter": 0.5}
    experiment = prepare(config_of("semi_supervised", colours, keys))
    pixels = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
    batch = experiment.loader.sample(np.arange(12)) | {"unlabelled_pixels": pixels}
    views = jax.jit(experiment.augment)(jax.random.key(0), batch)

    def moves(image, view):
        padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "reflect")
        return [
            (top, left, way)
            for top, left, way in itertools.product(range(3), range(3), (1, -1))
            if np.array_equal(padded[top : top + 8, left : left + 8][:, ::way], view)
        ]

    found = [move for (move,) in map(moves, pixels, views["plain_pixels"])]
    assert len(set(found)) > 4
    assert {way for *_, way in found} == {1, -1}
    assert not any(map(moves, pixels, views["changed_pixels"]))


@pytest.mark.slow
def test_hidden_labels_cannot_change_the_weights(colours, tmp_path):
    train = partly_labelled(colours, labelled=6)["train"]
    assert np.bincount(train.labels + 1).tolist() == [24, 2, 2, 2]
    # Two hidden images trade folders, and neither then takes a label from another.
    hidden = [name for name, x in zip(train.ids, train.labels, strict=True) if x == NO_LABEL]
    moved = shutil.copytree(colours, tmp_path / "moved")
    one, other = (
        moved / next(x for x in hidden if f"/{name}/" in x).removeprefix(f"{colours}/")
        for name in ("red", "blue")
    )
    one.rename(other.with_name("a.png")), other.rename(one.with_name("b.png"))
    for source in (colours, moved):
        config = config_of("semi_supervised", source, {"train.epochs": 1})
        vit_jax.train(config, tmp_path / f"run of {source.name}")
    assert_equal(*(vit_jax.load(tmp_path / f"run of {x.name}").weights for x in (colours, moved)))


def test_held_out_images_never_enter_pretraining(colours, tmp_path):
    more = write_colours(tmp_path, 2, seed=5) / "red"
    everything = shutil.copytree(colours, more / "all", ignore=shutil.ignore_patterns("green"))
    Image.open(colours / "test/green/0.png").save(everything / "renamed.bmp")
    splits = partly_labelled(colours, unlabelled=str(more), val_fraction=0.2)
    seen = {
        name: {split.read(file).tobytes() for file in split.ids} for name, split in splits.items()
    }
    assert not seen["train"] & (seen["val"] | seen["test"])
    assert len(splits["train"]) == 30 - len(seen["val"]) + 2


@pytest.mark.slow
def test_collapsed_features_get_a_warning(tmp_path, cli):
    (tmp_path / "same").mkdir()
    for index in range(4):
        pixels = np.full((64, 64, 3), 99, np.uint8)
        pixels[0, index, 0] = 100  # Lost when it is made small.
        Image.fromarray(pixels).save(tmp_path / f"same/{index}.png")
    keys = {"task": "simclr", "train.epochs": 1} | SMALL["simclr"]
    status, out, err = cli(*tiny_flags(tmp_path / "same", tmp_path / "run", keys))
    assert (status, "collapsed" in err) == (0, True)
    assert json.loads(out)["train_feature_spread"] < 0.01


def test_the_neighbours_vote_as_in_scikit_learn(monkeypatch):
    monkeypatch.setattr("vit_jax.data.neighbours.BLOCK", 500)
    random = np.random.default_rng(0)
    bank, asked = random.normal(size=(100, 6)) + 2, random.normal(size=(23, 6)) + 2
    labels, mean = random.integers(4, size=100), bank.mean(axis=0)
    peer = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    expected = peer.fit(bank - mean, labels).predict_proba(asked - mean)
    assert_close(jax.nn.softmax(neighbours.votes(asked, bank, labels, 4)), expected, 1e-4)


def test_greyscale_is_pillows_and_no_jitter_changes_nothing():
    pixels = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
    key, grey = jax.random.key(0), Image.fromarray(pixels).convert("L").convert("RGB")
    np.testing.assert_allclose(recoloured(key, np.float32(pixels), 0, 1), grey, atol=0.51)
    np.testing.assert_allclose(recoloured(key, np.float32(pixels), 0, 0), pixels, atol=1e-3)
