"""Revisions, converted weights and offline use, through the real client."""

import json
import shutil

import pytest
import safetensors.numpy

import vit_jax
from tests.pretrained.test_importing import OURS, save_hugging_face
from tests.pretrained.test_towers import clip  # noqa: F401
from tests.support import assert_equal
from vit_jax.messages import InputError


def forget_file_lists(hub):
    """Older clients, and those that fetch one file at a time, leave none in the cache."""
    for folder in hub.cache.glob("*/trees"):
        shutil.rmtree(folder)


def shard(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    homes = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(homes.values()):
        part = {name: x for name, x in tensors.items() if homes[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture
def pickled(hub, tmp_path):
    """The commit of a main branch that has only a pickle. `tmp_path` then gets safetensors."""
    (save_hugging_face(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    commit = hub.commit("main", tmp_path)
    save_hugging_face(tmp_path)
    return commit


def test_a_revision_is_a_branch_a_pull_request_or_a_commit(hub, tmp_path):
    for ref in ("main", "v1", "refs/pr/3", "old"):
        commit = hub.commit(ref, save_hugging_face(tmp_path, id2label={"0": ref}))
    expected = {"": "main", "@v1": "v1", "@refs/pr/3": "refs/pr/3", f"@{commit}": "old"}
    for suffix, message in {"@v2": "no such revision", "@": "names no revision"}.items():
        with pytest.raises(InputError, match=message):
            vit_jax.load(f"hf:a/b{suffix}")
    for _ in range(2):
        assert {x: vit_jax.load(f"hf:a/b{x}").class_names[0] for x in expected} == expected
        hub.go_offline()


@pytest.mark.parametrize("sharded", [False, True])
def test_the_converters_pull_request_is_found_and_remembered(sharded, hub, pickled, tmp_path):
    hub.pull_request(tmp_path, pickled, author="someone")
    hub.pull_request(shard(tmp_path) if sharded else tmp_path, pickled)
    assert_equal(vit_jax.load("hf:a/b").weights, OURS)
    assert not any(x.endswith(".bin") or hub.refs["refs/pr/1"] in x for x in hub.asked)
    hub.go_offline()
    assert_equal(vit_jax.load("hf:a/b").weights, OURS)


@pytest.mark.parametrize(
    "fault", [{"author": "someone"}, {"status": "closed"}, {"parent": "0" * 40}]
)
def test_other_pull_requests_are_not_trusted(fault, hub, pickled, tmp_path):
    hub.pull_request(tmp_path, **{"parent": pickled} | fault)
    vit_jax.load("hf:a/b@refs/pr/1")  # Being in the cache does not make it the model's weights.
    with pytest.raises(InputError, match="do not read a pickle"):
        vit_jax.load("hf:a/b")
    hub.go_offline()
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        vit_jax.load("hf:a/b")


def test_a_private_models_conversion_may_be_its_owners(hub, pickled, tmp_path):
    hub.private = True
    hub.pull_request(tmp_path, pickled, author="owner")
    assert_equal(vit_jax.load("hf:a/b").weights, OURS)


@pytest.mark.parametrize("kind", ["clip", "sharded"])
def test_a_complete_cache_works_offline(kind, hub, clip, tmp_path):  # noqa: F811
    hub.commit("main", folder := clip if kind == "clip" else shard(save_hugging_face(tmp_path)))
    expected = vit_jax.load(folder)
    vit_jax.load("hf:a/b")
    hub.go_offline()
    hub.asked.clear()
    if kind == "sharded":
        forget_file_lists(hub)
    model = vit_jax.load("hf:a/b")
    assert_equal(model.weights, expected.weights)
    assert (model.preprocessing, hub.asked) == (expected.preprocessing, [])


@pytest.mark.parametrize("file", ["preprocessor_config.json", "model-1.safetensors"])
def test_an_incomplete_cache_is_refused_offline(file, hub, tmp_path):
    hub.commit("main", shard(save_hugging_face(tmp_path)))
    vit_jax.load("hf:a/b")
    next(hub.cache.glob(f"*/snapshots/*/{file}")).unlink()
    forget_file_lists(hub)
    hub.go_offline()
    with pytest.raises(InputError, match="does not hold all of hf:a/b"):
        vit_jax.load("hf:a/b")


def test_an_unknown_or_unsupported_model_is_refused_before_its_weights_come(hub, tmp_path):
    with pytest.raises(InputError, match=r"has no model no/such that you may read \(HTTP 404\)"):
        vit_jax.load("hf:no/such")
    hub.commit("main", save_hugging_face(tmp_path, model_type="swin"))
    with pytest.raises(InputError, match="its architecture is 'swin'"):
        vit_jax.load("hf:a/b")
    assert not any("safetensors" in path for path in hub.asked)
