"""Pretrained weights in another architecture, patterns of parameters, and LoRA."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import vit_jax
from tests.support import ROOT, assert_close, assert_equal, random_variables, tiny_config
from tests.transfer.test_transfer import config
from vit_jax.config import patterns
from vit_jax.messages import InputError
from vit_jax.models import ViT, lora
from vit_jax.training.build import prepare

NAMES = [f"params/block_{n}/{x}/kernel" for n in (1, 10) for x in ("attn/query", "mlp/expand")]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("block_1", [0, 1]),
        ("params/block_1/", [0, 1]),
        ("block_1*/attn", [0, 2]),
        ("attn/query, block_10", [0, 2, 3]),
        ("* !mlp block_10/mlp", [0, 2, 3]),
    ],
)
def test_a_pattern_matches_whole_parts_and_the_last_decides(text, rows):
    found = patterns.chosen("key", text, NAMES)
    assert [n for n, name in enumerate(NAMES) if found.get(name)] == rows


def first_weights(experiment):
    return jax.device_get(experiment.step.initial_state().weights())


def test_a_changed_model_gets_what_matches_and_lists_the_rest(trained, colours, capsys):
    own = f"{ROOT}/examples/temperature.py:TemperatureAttention"
    keys = {"model.registers": 2, "model.attention": own, "model.depth": 2, "model.pool": "mean"}
    with pytest.raises(InputError, match=r"no place for these weights of init_from:\s+cls_token"):
        prepare(config("finetune", colours, trained, keys))
    run = prepare(
        config(
            "finetune",
            colours,
            trained,
            keys | {"transfer.drop": "cls_token", "transfer.layer_decay": 0.2},
        )
    )
    listed = capsys.readouterr().err
    assert "block_{0,1}/attn/log_temperature\n" in listed
    assert "Unused weights (16):\n  cls_token" in listed
    before, after = vit_jax.load(trained).weights, first_weights(run)
    assert_equal(after["params/positions"], before["params/positions"][:, 1:])
    kept = [name for name in before if name.startswith(("params/block_0", "params/patches"))]
    assert_equal([after[name] for name in kept], [before[name] for name in kept])
    assert after["params/block_1/attn/query/kernel"].std() > 0.1
    assert run.model.learning_rate_scales["params/register_tokens/tokens"] == 1
    assert run.model.learning_rate_scales["params/patches/kernel"] == pytest.approx(0.2**3)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("finetune", {"model.num_heads": 3}, "do not fit init_from"),
        ("finetune", {"transfer.freeze": "atn"}, "matches no parameter. Did you mean attn"),
        ("finetune", {"transfer.freeze": "*"}, "nothing to train"),
        ("finetune", {"optimizer.learning_rate_scales": "haed=2"}, "Did you mean head"),
        ("finetune", {"optimizer.learning_rate_scales": "head"}, "a list such as"),
        ("linear_probe", {"model.registers": 1}, "never train these new weights"),
        ("linear_probe", {"transfer.lora_rank": 1}, "leave out transfer.lora_rank"),
    ],
)
def test_what_cannot_work_is_refused(trained, colours, name, keys, message):
    with pytest.raises(InputError, match=message):
        prepare(config(name, colours, trained, keys))


def test_patterns_freeze_and_scale_a_run_from_scratch(colours):
    keys = {"optimizer.name": "sgd", "optimizer.learning_rate_scales": "*=2, head=0.5, attn=0"}
    step = prepare(tiny_config(colours, keys)).step
    assert {name.split("/")[2] for name in step.shapes.frozen} == {"attn"}
    ones = {name: np.ones(2, "f") for name in ("params/head/bias", "params/norm/bias")}
    optimizer = step.optimizer.transformation()
    head, norm = optimizer.update(ones, optimizer.init(ones), ones)[0].values()
    assert_close(norm / head, 4)


def test_lora_starts_as_the_model_and_merges_into_the_same_function():
    plain, images = ViT(3, 4, 8, 1, 2), jax.random.normal(jax.random.key(0), (2, 8, 8, 3))
    adapted = plain.clone(lora_rank=2)
    weights = flatten_dict(random_variables(adapted, images, train=False), sep="/")

    def logits(module, weights):
        return module.apply(unflatten_dict(weights, sep="/"), images, train=False)

    merged = lora.merged(weights)
    assert_close(logits(plain, merged), logits(adapted, weights), 1e-4)
    change = merged[name := "params/block_0/mlp/expand/kernel"] - weights[name]
    assert np.linalg.matrix_rank(change, 1e-4) == 2
    first = flatten_dict(
        jax.jit(adapted.init, static_argnames="train")(jax.random.key(0), images, train=False),
        sep="/",
    )
    assert_equal(logits(adapted, first | merged), logits(plain, merged))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"runtime.remat": True, "runtime.devices": 2}], ids=str)
def test_lora_trains_only_its_updates_and_is_merged_at_export(
    cli, trained, colours, tmp_path, layout
):
    keys = {"transfer.from_probe": False, "augment.crop_padding": 1, "transfer.freeze": "!norm"}
    keys |= {"optimizer.min_warmup_steps": 0, "transfer.lora_rank": 2} | layout
    results = vit_jax.train(config("lora", colours, trained, keys), run := tmp_path / "run")
    before, model = vit_jax.load(trained), vit_jax.load(run)
    assert results["start_test_loss"] == pytest.approx(before.evaluate()["loss"], rel=1e-5)
    changed = {n for n, x in before.weights.items() if not np.array_equal(x, model.weights[n])}
    assert {name.split("/")[1] for name in changed} == {"head", "norm"}
    assert all(abs(x).max() > 0.01 for n, x in model.weights.items() if "lora_up" in n)

    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype="u1")
    for form in ("safetensors", "transformers"):
        assert cli("export", run, f"--format={form}", f"--out={tmp_path / form}")[0] == 0
        exported = vit_jax.load(tmp_path / form)
        assert exported.weights.keys() == before.weights.keys()
        assert_close(exported.outputs(pixels), model.outputs(pixels), 1e-4)
    again = prepare(config("finetune", colours, run))
    assert_equal(first_weights(again), model.merged().weights)
