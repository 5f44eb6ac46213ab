import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny_config, tiny_flags
from vit_jax.config import default_config, load_config, packaged_configs, resolve
from vit_jax.config.combinations import check_combinations
from vit_jax.config.keys import flatten, keys_of
from vit_jax.messages import InputError
from vit_jax.training.build import prepare

KEYS = keys_of("classification")


@pytest.mark.parametrize("name", packaged_configs())
def test_packaged_configs_are_valid_and_survive_being_typed_out(name):
    config = load_config(name)
    if "teacher" in config and config.model.distill_token:
        config.teacher = "some/workdir"
    check_combinations(config, own_module=False)
    assert resolve({}, {key: str(value) for key, value in flatten(config).items()}) == config


def test_mini_vit_is_the_reference_recipe():
    values = flatten(load_config("mini_vit"))
    chosen = {key: value for key, value in values.items() if value != KEYS[key].default}
    assert set(chosen) == {"data.source", "data.image_size", "init.positions", "init.attention"}
    assert (values["optimizer.name"], values["optimizer.learning_rate"]) == ("adamw", 3e-4)
    assert (values["train.epochs"], values["optimizer.schedule"]) == (20, "cosine")


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("data.image_size", "64", (64, 64)),
        ("data.image_size", "32x48", (32, 48)),
        ("stem.channels", "(8, 16)", (8, 16)),
        ("optimizer.learning_rate", "1", 1.0),
        ("train.epochs", "1e2", 100),
        ("runtime.remat", "False", False),
        ("data.source", "007", "007"),
    ],
)
def test_overrides_take_their_keys_type(key, text, expected):
    assert repr(flatten(resolve({}, {key: text}))[key]) == repr(expected)


@given(st.sampled_from(sorted(KEYS)), st.text() | st.floats().map(str) | st.integers().map(str))
def test_any_override_gives_a_valid_value_or_our_error(key, text):
    with contextlib.suppress(InputError):
        value = flatten(resolve({}, {key: text}))[key]
        assert type(value) is type(KEYS[key].default)
        assert KEYS[key].accepts(value)


def test_a_mistyped_key_in_a_file_is_reported_with_its_line(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from vit_jax.config import default_config\n"
        "def get_config():\n    config = default_config()\n    config.train.epoch = 3\n"
    )
    with pytest.raises(InputError, match=r"mine\.py, line 4: there is no key epoch\. .* epochs\?$"):
        load_config(file)


def test_values_set_from_python_are_checked_too():
    config = default_config()
    config.train.epochs = 2.5
    with pytest.raises(InputError, match=r"train\.epochs=2\.5"):
        resolve(config)


def test_model_keys_reach_the_module(colours):
    fields = {"activation": "relu", "head": "mlp"}
    overrides = {f"model.{name}": value for name, value in fields.items()}
    module = prepare(tiny_config(colours, overrides)).model.module
    assert {name: getattr(module, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("runtime.devices", 5000, "to 256"),
        ("model.depth", 100000, "to 512"),
        ("data.image_size", 100000, "up to 4096"),
        ("stem.residual_layers", 10**6, "to 64"),
        ("augment.randaugment_ops", 10**9, "to 64"),
        ("train.epochs", 10**12, "the limit is 2,147,483,647"),
        ("model.width", 2**15, "this machine does not have"),
    ],
)
def test_a_size_past_its_limit_is_refused(cli, colours, tmp_path, key, value, message):
    keys = {"model.mlp_ratio": 64, key: value}
    status, _, err = cli(*tiny_flags(colours, tmp_path, keys))
    assert (status, message in err) == (2, True), err


def test_a_huge_table_is_refused_unread(cli, tmp_path):
    with open(table := tmp_path / "labels.csv", "wb") as file:
        file.truncate(3 * 10**9)
    status, _, err = cli(*tiny_flags(table, tmp_path / "run"))
    assert (status, "the limit is 256" in err) == (2, True)
