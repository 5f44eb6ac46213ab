"""`label` and `audit` use the faster precision, say so, and share features with `classify`."""

from unittest import mock

import numpy as np
import pytest

import vit_jax
from tests.support import write_colours
from vit_jax.data.examples import Examples
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.inference.search import readable
from vit_jax.labelling import judge
from vit_jax.runtime import precision
from vit_jax.training.build import prepare


@pytest.fixture(scope="module")
def backbone(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone") / "model"
    vit_jax.save(vit_jax.load(trained, num_classes=0), folder)
    return folder


@pytest.fixture
def classify(backbone, monkeypatch):
    """Gives `classify` a tiny backbone, on a processor that is faster in bfloat16."""

    def config(name="classify", **more):
        return vit_jax.load_config(name, {"init_from": backbone} | more)

    monkeypatch.setattr(judge, "load_config", config)
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(precision, "LEAST_WIDTH", 1)
    return config


@pytest.fixture
def passes(monkeypatch, tmp_path):
    """Starts with an empty cache, and lists the precision of each pass through a model."""
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path / "cache"))
    precisions = []
    batches = ImageRunner.batches

    def recorded(runner, *arguments):
        precisions.append(runner.precision)
        return batches(runner, *arguments)

    monkeypatch.setattr(ImageRunner, "batches", recorded)
    return precisions


@pytest.mark.parametrize(
    ("words", "has_bfloat16", "expected"),
    [
        (["audit"], True, "bfloat16"),
        (["audit"], False, "float32"),
        (["audit", "--precision=float32"], True, "float32"),
        (["label", "--next=1"], True, "bfloat16"),
    ],
)
def test_a_command_says_which_precision_it_used(
    words, has_bfloat16, expected, classify, passes, cli, colours, monkeypatch
):
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: has_bfloat16)
    status, out, err = cli(*words, colours / "test")
    assert (status, passes) == (0, [expected])
    assert f"in {expected}." in out + err


def test_the_default_judge_sees_the_whole_image_at_196_pixels(backbone, monkeypatch):
    load = mock.Mock(return_value=vit_jax.load(backbone))
    monkeypatch.setattr(judge, "load_classifier", load)
    assert judge.judge_of(None).preprocessing.resize == "squash"
    assert load.call_args.args[-1] == (196, 196)


@pytest.mark.slow
def test_audit_label_and_classify_run_the_model_once_between_them(classify, passes, tmp_path):
    folder = write_colours(tmp_path / "images", 8)
    vit_jax.audit(folder)
    with vit_jax.Labelling(folder, label_column="none") as session:
        assert len(session.next(3)) == 3
    run = prepare(classify(**{"data.source": folder}))
    assert len(run.probe.train_outputs) == 24
    assert passes == ["bfloat16"]


@pytest.mark.parametrize("count", [10, 10**6])
def test_a_small_and_a_large_source_get_the_features_of_embed(count, classify, colours):
    model = judge.judge_of(None, judge.LoadOptions())
    files = sorted(map(str, colours.glob("test/*/0.png")))
    images, _ = readable(model, Examples.of_files(files))
    features = judge.JudgedFeatures(model, count).of(images)
    np.testing.assert_allclose(features, model.embed(files), rtol=1e-3, atol=1e-5)
