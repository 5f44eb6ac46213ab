"""What a run takes over from the model that it starts from."""

import runpy

import jax
import pytest
from flax.traverse_util import unflatten_dict

import vit_jax
from tests.support import assert_close, tiny_config
from tests.transfer.test_transfer import RUNTIME, config
from vit_jax.config.builders import resolved_for_run
from vit_jax.config.keys import flatten
from vit_jax.messages import InputError
from vit_jax.training.build import prepare
from vit_jax.transfer.config import HEAD_TRAINING, probe_config
from vit_jax.workdir.metadata import read_json, sealed, write_json

RECIPES = ["linear_probe", "classify", "finetune", "lora"]


@pytest.fixture
def padded(workdir):
    """A trained model that reads images with `data.resize=pad`."""
    fields = read_json(workdir / "metadata.json")
    fields["preprocessing"]["resize"] = "pad"
    write_json(workdir / "metadata.json", sealed(fields))
    return workdir


def reading_of(recipe, start, source, overrides=None):
    keys = RUNTIME | {"data.source": source, "init_from": start, "transfer.freeze_blocks": 0}
    run = prepare(vit_jax.load_config(recipe, keys | (overrides or {})), dry_run=True)
    return run.data.preprocessing.size, run.data.preprocessing.resize


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_reads_images_as_its_start_does(recipe, padded, colours):
    crops = {"augment.crop_padding": 1} if recipe in ("finetune", "lora") else {}
    assert reading_of(recipe, padded, colours, crops) == ((8, 8), "pad")


def test_the_users_own_size_and_resizing_win(padded, colours):
    keys = {"data.image_size": 12, "data.resize": "squash"}
    assert reading_of("linear_probe", padded, colours, keys) == ((12, 12), "squash")


def test_an_imported_checkpoint_gets_the_recipes_size():
    recipe = vit_jax.load_config("finetune", {"init_from": "hf:a/b", "data.source": "digits"})
    assert resolved_for_run(recipe, None).data.image_size == recipe.transfer.image_size != ()


def test_the_user_may_ask_for_an_imported_checkpoints_own_size_and_resizing():
    keys = {"init_from": "hf:a/b", "data.image_size": "", "data.resize": "auto"}
    data = resolved_for_run(vit_jax.load_config("finetune", keys), None).data
    assert (data.image_size, data.resize) == ((), "auto")


def test_the_users_size_is_the_probes_too():
    keys = {"data.image_size": 336, "data.resize": "pad"}
    recipe = resolved_for_run(vit_jax.load_config("finetune", keys), None)
    assert probe_config(recipe).data.image_size == (336, 336)


def test_the_probe_to_beat_is_that_of_classify():
    finetune, classify = (resolved_for_run(name, None) for name in ("finetune", "classify"))
    of_probe = flatten(probe_config(finetune))
    differing = {key for key, value in flatten(classify).items() if of_probe[key] != value}
    assert differing == {*HEAD_TRAINING, "transfer.image_size"}  # These decide nothing.


def test_mean_pooling_leaves_the_patches_tokens_as_they_were(trained, colours):
    start = vit_jax.load(trained)
    run = prepare(config("finetune", colours, trained, {"model.pool": "mean"}))
    images = jax.random.normal(jax.random.key(0), (2, 8, 8, 3))

    def encode(vit):
        return vit.encode(vit.embed(images, train=False), train=False)

    before = start.module.apply(unflatten_dict(start.weights, sep="/"), method=encode)
    variables = jax.device_get(run.step.initial_state().variables())
    features = run.model.module.apply(variables, method=lambda x: x.pooled(encode(x), train=False))
    assert_close(features, before[:, 1:].mean(axis=1))


def test_mean_pooling_drops_the_class_token_if_asked_to(trained, colours):
    keys = {"model.pool": "mean", "transfer.drop": "cls_token"}
    assert prepare(config("finetune", colours, trained, keys)).model.module.registers == 0


def test_the_crop_is_checked_against_the_starts_size(trained, colours):
    keys = {"augment.crop_padding": 40, "data.image_size": 48}
    assert prepare(config("finetune", colours, trained, keys)).config.augment.crop_padding == 40
    with pytest.raises(InputError, match=r"crop_padding=8 must be less than .* 8x8"):
        prepare(config("finetune", colours, trained, {"augment.crop_padding": 8}))


@pytest.mark.parametrize(
    ("key", "size"), [("transfer.image_size", (12, 12)), ("data.image_size", None)]
)
def test_a_recipes_size_is_rounded_to_whole_patches_and_the_users_is_refused(
    key, size, trained, colours, monkeypatch
):
    monkeypatch.setattr("vit_jax.transfer.config._trained_here", lambda _: None)
    if size:
        assert reading_of("classify", trained, colours, {key: 13})[0] == size
    else:
        with pytest.raises(InputError, match="must be a multiple of 4"):
            reading_of("classify", trained, colours, {key: 13})


def test_fine_tuning_reads_no_other_config(trained, colours, monkeypatch):
    recipe = config("finetune", colours, trained, {"transfer.from_probe": True})
    monkeypatch.delattr(runpy, "run_path")  # Config files are read with this.
    assert prepare(recipe).probe.chosen


@pytest.mark.slow
def test_a_key_that_the_start_lacks_is_refused(colours, tmp_path):
    keys = {"model.name": "resnet", "stem.channels": 4, "train.epochs": 1}
    resnet = tiny_config(colours).to_dict()
    resnet["model"] = vit_jax.config.default_config().model.to_dict()
    resnet["init"] = vit_jax.config.default_config().init.to_dict()
    vit_jax.train(vit_jax.config.resolve(resnet, keys), tmp_path)
    with pytest.raises(InputError, match=r"has no model\.dropout\. Set that to 0"):
        prepare(config("finetune", colours, tmp_path, {"model.dropout": 0.1}))
