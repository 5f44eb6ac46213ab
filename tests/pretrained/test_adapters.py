"""A model with a PEFT adapter never answers as its base does."""

import json

import pytest

import vit_jax
from tests.pretrained.test_importing import OURS, save_hugging_face
from tests.support import assert_equal
from vit_jax.messages import InputError


def add_adapter(folder):
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    (folder / "adapter_model.safetensors").touch()


@pytest.mark.parametrize("has_base", [True, False])
@pytest.mark.parametrize("on_hub", [True, False])
def test_an_adapter_is_refused_with_the_way_to_merge_it(has_base, on_hub, hub, tmp_path):
    if has_base:
        save_hugging_face(tmp_path)
    add_adapter(tmp_path)
    hub.commit("main", tmp_path)
    for _ in range(2):
        with pytest.raises(InputError, match=r"PEFT adapter.*merge_and_unload"):
            vit_jax.load("hf:a/b" if on_hub else tmp_path)
        hub.go_offline()


def test_without_the_adapters_files_the_base_loads(tmp_path):
    add_adapter(save_hugging_face(tmp_path))
    with pytest.raises(InputError, match=r"without the adapter_\* files"):
        vit_jax.load(tmp_path)
    for file in list(tmp_path.glob("adapter_*")):
        file.unlink()
    assert_equal(vit_jax.load(tmp_path).weights, OURS)
