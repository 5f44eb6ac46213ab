import functools
import json
import re
import shlex
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import vit_jax
from tests.support import ROOT, random_variables
from vit_jax.export import onnx
from vit_jax.export.onnx import agreement
from vit_jax.inference import Classifier, int8
from vit_jax.inference import onnx_graph as extra
from vit_jax.inference.image_runner import pick_features
from vit_jax.messages import InputError, say_once
from vit_jax.models import Attention, ConvStem, EncoderBlock, ModernViT, ResNet, ViT
from vit_jax.runtime import precision as processor
from vit_jax.runtime.kernels import LayerOptions
from vit_jax.tasks import Classification
from vit_jax.workdir import modules as specs
from vit_jax.workdir.metadata import Metadata

PIXELS = np.random.default_rng(1).integers(256, size=(5, 8, 16, 3), dtype=np.uint8)
VIT = ViT(3, patch_size=2, width=32, depth=2, num_heads=2)


class Sharper(Attention):
    def attend(self, query, key, value, mask, *, train):
        return super().attend(query * 5, key, jnp.abs(value), mask, train=train)


class OneKey(Attention):
    """Written out, since the tests check the shapes in the parent's signatures."""

    def __call__(self, x, context, mask=None, *, train):
        key, value = self.keys_and_values(context)
        query, key = self.split_heads(self.query(x)), key.mean(axis=2, keepdims=True)
        return self.out(self.attend(query, key, value, mask, train=train).reshape(x.shape))

    def attend(self, query, key, value, mask, *, train):
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
        weights = self.drop(jax.nn.softmax(scores), deterministic=not train)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


ONE_KEY = VIT.clone(block_cls=functools.partial(EncoderBlock, attention_cls=OneKey))
EDITED = VIT.clone(block_cls=functools.partial(EncoderBlock, attention_cls=Sharper))
MODERN = ModernViT(3, 2, 32, 1, 2, positions="relative", registers=2, pool="attention")


def model_of(module, precision="float32", change=lambda weights: None):
    variables = random_variables(module, np.float32(PIXELS), train=False)
    change(weights := flatten_dict(variables, sep="/"))
    metadata = Metadata("classification", specs.to_spec(module), {"size": [8, 16]}, list("abc"))
    return Classifier(
        module, weights, metadata, Classification(names=list("abc")), precision=precision
    )


def gap(module, precision, **options):
    models = (model_of(module, each, **options) for each in ("float32", precision))
    return np.abs(np.subtract(*(model.outputs(PIXELS) for model in models))).max()


@pytest.fixture
def onnx_extra():
    pytest.importorskip("jax2onnx", reason="needs the onnx extra")


def test_bfloat16_rounds_an_edited_model_and_changes_nothing_else():
    assert 1e-4 < gap(EDITED, "bfloat16") < 0.1


def test_features_of_one_precision_are_never_given_for_another(cli, trained, colours, tmp_path):
    def embed(*flags):
        assert cli("embed", trained, colours / "test", f"--out={tmp_path}/x.npz", *flags)[0] == 0
        return np.load(tmp_path / "x.npz")["features"]

    exact, rounded = embed(), embed("--precision=bfloat16")
    assert 1e-5 < np.abs(exact - rounded).max() < 0.1
    np.testing.assert_array_equal(embed("--precision=float32"), exact)


@pytest.mark.parametrize(
    ("precision", "has_bfloat16", "width", "expected"),
    [
        ("bfloat16", False, 384, "no bfloat16 instructions"),
        ("bfloat16", True, 384, ""),
        ("int8", False, 64, "too small"),
        ("float32", False, 64, ""),
    ],
)
def test_it_says_where_it_would_be_slower(
    monkeypatch, capsys, precision, has_bfloat16, width, expected
):
    monkeypatch.setattr(processor, "cpu_has_bfloat16", lambda: has_bfloat16)
    monkeypatch.setattr(processor.jax, "default_backend", lambda: "cpu")
    say_once.cache_clear()
    processor.warn_if_slower(precision, {"kernel": np.zeros((width, 1000))})
    assert expected in (said := capsys.readouterr().err) and bool(said) == bool(expected)


def test_an_array_that_an_inner_function_closes_over_is_in_the_caches_key():
    def identity(gain):
        class Scaled(ViT):
            def pooled(self, x, *, train):
                return jax.jit(lambda y: y * gain[None])(super().pooled(x, train=train))

        return model_of(Scaled(3, 4, 8, 1, 2)).runner.identity(pick_features)

    assert identity(np.ones(8, "f")) == identity(np.ones(8, "f")) != identity(-np.ones(8, "f"))


@pytest.mark.parametrize(
    ("rounded", "kind", "one_class", "is_refused"),
    [
        ([[0.99, 0.1], [0.1, 0.2]], "probabilities", True, False),
        ([[0.99, 0.1], [0.1, 0.2]], "probabilities", False, True),
        ([[0.9, 0.8], [0.5, 0.6]], "outputs", False, True),
        ([[0.9, 0.81], [0.1, 0.2]], "outputs", False, False),
    ],
)
def test_an_export_is_judged_by_what_its_outputs_mean(rounded, kind, one_class, is_refused):
    score, _ = agreement(np.array([[0.9, 0.8], [0.1, 0.2]]), np.array(rounded), kind, one_class)
    assert (score < 0.98) == is_refused


@pytest.mark.slow
def test_an_int8_export_that_disagrees_is_not_written(
    onnx_extra, cli, trained, tmp_path, monkeypatch
):
    exact = onnx.run_file
    monkeypatch.setattr(onnx, "run_file", lambda *inputs: np.roll(exact(*inputs), 1, axis=-1))
    command = ("export", trained, "--format=onnx", f"--out={tmp_path}/model.onnx")
    status, _, said = cli(*command, "--precision=int8")
    assert (status, "--precision=float32" in said, list(tmp_path.iterdir())) == (2, True, [])
    assert cli(*command, "--precision=float32")[0] == 0


def test_heads_that_share_a_key_have_a_gradient_under_the_fast_forms():
    variables = random_variables(ONE_KEY, np.float32(PIXELS), train=False)
    images = jnp.float32(PIXELS / 255)

    def gradient(platform):
        with LayerOptions(platform).applied():
            return jax.jit(jax.grad(lambda x: ONE_KEY.apply(variables, x, train=True).sum()))(
                images
            )

    np.testing.assert_allclose(gradient("cpu"), gradient(None), atol=1e-4)


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        (["jax", "jaxlib"], []),
        (["jax-cuda13-plugin", "jax-cuda13-pjrt", "nvidia_cudnn_cu13"], ["jax[cuda13]"]),
        (["jax_cuda12_plugin"], ["jax[cuda12-local]"]),
        (["libtpu"], ["jax[tpu]"]),
    ],
)
def test_the_advice_for_the_extra_keeps_an_accelerators_plugin(monkeypatch, installed, expected):
    found = [types.SimpleNamespace(name=name) for name in installed]
    monkeypatch.setattr(extra.importlib.metadata, "distributions", lambda: found)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert shlex.split(extra.install_command()) == ["pip", "install", *extras["onnx"], *expected]


def test_what_cannot_be_done_is_refused(cli, trained, colours, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="must be one of float32, bfloat16, int8"):
        vit_jax.load(trained, precision="float16")
    out = f"--out={tmp_path}/out"
    assert (
        "except for" in cli("export", trained, "--format=safetensors", "--precision=int8", out)[2]
    )
    tuning = ("--config=finetune", "--config.transfer.precision=int8", "--dry-run")
    assert "is for a linear probe" in cli(*tuning)[2]
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, said = cli("predict", trained, colours / "test/red/0.png", "--precision=int8")
    assert (status, "pip install" in said) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "module", [VIT, EDITED, ONE_KEY, MODERN], ids=["plain", "edited", "one key", "modern"]
)
def test_int8_is_near_float32(onnx_extra, module):
    assert 1e-4 < gap(module, "int8") < 0.2


@pytest.mark.slow
def test_in_int8_one_huge_token_does_not_drown_the_others(onnx_extra):
    def outlier(weights):
        """The last patch alone drives one hidden unit to thousands, and nothing reads that unit."""
        weights["params/positions"][0, :, 0] = [-30] * 32 + [30]
        weights["params/block_0/mlp/expand/kernel"][:, 0] = 1000 * np.eye(32)[0]
        weights["params/block_0/mlp/expand/kernel"][0, 1:] = 0
        weights["params/block_0/mlp/project/kernel"][0] = 0

    assert gap(VIT.clone(depth=1), "int8", change=outlier) < 0.03


@pytest.mark.slow
def test_in_int8_an_image_does_not_depend_on_its_batch(onnx_extra):
    model = model_of(VIT, "int8")
    np.testing.assert_array_equal(model.outputs(PIXELS)[2], model.outputs(PIXELS[2:3])[0])
    with pytest.raises(InputError, match="this model has none"):
        model_of(ResNet(3, ConvStem((4,), (0,))), "int8").predict(PIXELS)


@pytest.mark.slow
def test_an_int8_export_is_small_and_measures_itself(onnx_extra, cli, trained, colours, tmp_path):
    from vit_jax.export import export

    wide = model_of(VIT.clone(width=192))
    for precision in ("float32", "int8"):
        said = export(wide, "onnx", tmp_path / precision, precision=precision)
    assert (tmp_path / "int8").stat().st_size < (tmp_path / "float32").stat().st_size / 3
    assert "crops of two stock photographs" in said

    file = tmp_path / "model.onnx"
    said = cli("export", trained, "--format=onnx", "--precision=int8", f"--out={file}")[1]
    assert "On 12 image(s), 100.0% of first choices are unchanged" in said
    card = (tmp_path / "model.onnx.md").read_text()
    assert "100.0% of first choices" in card
    snippet = re.search("```python\n(.*?)```", card, re.S)[1]
    command = [sys.executable, "-c", snippet, colours / "test/red/0.png"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split()[1] == "red"


@pytest.mark.slow
def test_the_runtime_fuses_the_graph_into_its_own_kernels(onnx_extra, tmp_path):
    import onnx
    import onnxruntime

    from vit_jax.export import export

    export(model_of(VIT), "onnx", tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    kinds = " ".join(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert [kinds.count(kind) for kind in ("Einsum", "Gelu", "LayerNormalization")] == [0, 2, 5]


@pytest.mark.slow
def test_exact_sums_of_bytes_are_found_on_any_processor_that_has_them(onnx_extra):
    import onnxruntime

    (options := onnxruntime.SessionOptions()).add_session_config_entry(
        "session.x64quantprecision", "1"
    )
    if not (listed := Path("/proc/cpuinfo")).exists():
        pytest.skip("needs Linux's list of the processor's features")
    flags = set(listed.read_text().split())
    exact = bool(flags & {"avx_vnni", "avx512_vnni", "asimd"}) or "avx2" not in flags
    assert int8.sums_bytes_exactly() == exact
    assert int8.sums_bytes_exactly(options)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_probe_learns_from_rounded_features(
    onnx_extra, cli, trained, colours, tmp_path, precision
):
    def probe(name, *flags):
        values = {"init_from": trained, "data.source": colours, "data.image_size": 8}
        values |= {"runtime.tensorboard": False}
        words = [f"--config.{key}={value}" for key, value in values.items()]
        return json.loads(
            cli("--config=classify", f"--workdir={tmp_path / name}", *words, *flags)[1]
        )

    exact, rounded = probe("exact"), probe("rounded", f"--config.transfer.precision={precision}")
    assert rounded["test_accuracy"] == exact["test_accuracy"] == 1
    assert 0 < abs(rounded["test_loss"] - exact["test_loss"]) < 0.02
