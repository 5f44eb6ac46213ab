"""The generated pages of docs/reference/ describe all of the code, and are up to date."""

import argparse

import pytest

import vit_jax
from docs import build_reference as reference
from docs.generate.commands import flags_table
from docs.generate.markdown import prose
from docs.generate.python import Public, entry
from docs.generate.source import Undescribed
from vit_jax import models, registry, tasks
from vit_jax.cli.overview import PURPOSES
from vit_jax.config import packaged_configs
from vit_jax.config.keys import COMMON, Key, keys_of


def committed(name):
    return (reference.FOLDER / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert committed(name) == reference.page(name), "Run: python docs/build_reference.py"


@pytest.mark.parametrize("task", registry.TASKS)
def test_every_key_has_a_row(task):
    page = committed("keys.md")
    assert [name for name in keys_of(task) if f"\n| `{name}` |" not in page] == []


def test_every_exported_name_has_a_heading():
    names = [name for name in vit_jax.__all__ if name != "models"]
    names += [f"models.{name}" for name in models.__all__]
    names += [f"tasks.{name}" for name in tasks.__all__]
    page = committed("python.md")
    assert [name for name in names if f"### `vit_jax.{name}`" not in page] == []


def test_every_packaged_config_has_one_purpose():
    listed = [name for purpose in PURPOSES for name in purpose.configs]
    assert sorted(listed) == sorted(packaged_configs())


def test_a_key_without_a_meaning_is_an_error(monkeypatch):
    monkeypatch.setitem(COMMON, "train.new", Key(0))
    with pytest.raises(Undescribed, match=r"train\.new"):
        reference.page("keys.md")


def test_a_flag_without_help_is_an_error():
    parser = argparse.ArgumentParser()
    parser.add_argument("--new")
    with pytest.raises(Undescribed, match="--new"):
        flags_table(parser)


def test_a_public_name_without_a_docstring_is_an_error():
    with pytest.raises(Undescribed, match="activate"):
        list(entry(Public("models.Mlp", "activate")))


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("a | b", "a &#124; b"),
        ("ends with <eos>", "ends with &#60;eos&#62;"),
        ("such as `|` or `<b>`", "such as <code>&#124;</code> or `<b>`"),
        ("*.jpg in _unsure, by top_k", "&#42;.jpg in &#95;unsure, by top_k"),
        ("with --sort-into, [0]", "with `--sort-into`, &#91;0&#93;"),
    ],
)
def test_text_stays_text_in_a_table(text, cell):
    assert prose(text) == cell
