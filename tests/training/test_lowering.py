"""Lowering a step for an accelerator runs JAX's checks of its limits. `.ci/run` does them all."""

import dataclasses
import types

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import vit_jax
from tests.fixtures import make
from vit_jax.config import packaged_configs
from vit_jax.runtime.kernels import LayerOptions
from vit_jax.training.build import prepare

SOLVED = ("classify", "linear_probe", "multi_label", "regression")  # These have no step.
CASES = [
    pytest.param(
        name, platform, marks=[] if (name, platform) == ("mini_vit", "cuda") else pytest.mark.slow
    )
    for name in packaged_configs()
    if name not in SOLVED
    for platform in ("cuda", "tpu")
]


@pytest.mark.parametrize(("name", "platform"), CASES)
def test_the_step_lowers(name, platform, colours, trained, monkeypatch, tmp_path):
    if jax.default_backend() != "gpu":
        stand_in = types.SimpleNamespace(cudnn_get_version=lambda: 91200)
        monkeypatch.setattr(cudnn, "cuda_versions", stand_in)
    jax.clear_caches()
    config = vit_jax.load_config(name, {"train.precision": "bfloat16", "runtime.devices": 2})
    sources = {"translation": "toy"}
    if config.task == "segmentation":
        make.write_data(tmp_path / "data")
        sources[config.task] = str(tmp_path / "data" / "masked")
    config.data.source = sources.get(config.task, str(colours))
    if config.task != "translation":
        config.teacher = str(trained) if config.model.distill_token else ""
        if config.init_from:
            config.init_from, config.transfer.freeze_blocks = str(trained), 0
            config.data.image_size, config.transfer.drop = 16, ""
            config.transfer.from_probe = False
    experiment = prepare(config)
    layers = LayerOptions({"cuda": "gpu"}.get(platform, platform))
    step, rows = experiment.step, len(experiment.step.indices)
    step.placement = dataclasses.replace(step.placement, layers=layers)
    batch = experiment.loader.sample(np.zeros(1, int))
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), batch)

    text = step.trace(step.shapes, batch).lower(lowering_platforms=(platform,)).as_text()
    assert "all_reduce" in text
    if name in ("mini_vit", "deit"):
        assert ("cudnn$fmha" in text) == (platform == "cuda")
