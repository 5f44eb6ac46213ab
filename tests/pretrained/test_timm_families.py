"""Our table of timm's architectures, against timm itself. With `-s`, these print their figures."""

import functools
import json
import subprocess

import jax
import numpy as np
import pytest

import vit_jax
from tests.support import ROOT, scene
from vit_jax.messages import InputError
from vit_jax.pretrained import timm
from vit_jax.pretrained.timm_architectures import arguments_of

pytestmark = pytest.mark.slow
PEER_SCRIPT = ROOT / "tests/peers/timm_models.py"
TOLERANCE = 1e-4


@functools.partial(jax.jit, static_argnums=0)  # Many architectures are the same when made small.
def outputs(module, variables, images):
    return module.apply(variables, images, train=False)


def gap_from_timm(folder, **changes):
    model = vit_jax.load(folder)
    expected = np.load(folder / "expected.npz")
    found = outputs(model.module.clone(**changes), model.variables, expected["images"])
    assert found.shape == expected["output"].shape
    return float(np.abs(found - expected["output"]).max())


def is_listed(architecture):
    try:
        return bool(arguments_of(architecture, "It"))
    except InputError:
        return False


@pytest.mark.long
def test_every_timm_architecture_is_computed_exactly_or_refused_by_name(tmp_path, peer_python):
    subprocess.run([peer_python, PEER_SCRIPT, tmp_path], check=True)
    about = json.loads((tmp_path / "timm.json").read_text())
    listed = list(filter(is_listed, about["widths"]))
    assert {name: arguments_of(name, "It")["embed_dim"] for name in listed} == {
        name: about["widths"][name] for name in listed
    }
    assert not list(filter(is_listed, about["others"]))
    for name in about["widths"].keys() - listed:
        with pytest.raises(InputError, match=f"its architecture is '{name}'"):
            vit_jax.load(tmp_path / name)

    gaps = {name: gap_from_timm(tmp_path / name) for name in [*listed, *about["forms"]]}
    assert not {name: gap for name, gap in gaps.items() if not gap < TOLERANCE}
    # The comparison notices the smallest details that the table holds.
    for name in ("vit_base_patch16_clip_224", "vit_base_patch16_siglip_224"):
        assert gap_from_timm(tmp_path / name, norm_eps=3e-6) > TOLERANCE
        assert gap_from_timm(tmp_path / name, activation="gelu_tanh") > TOLERANCE

    taken = {tag: x for tag, x in about["tags"].items() if x["architecture"] in listed}
    for tag, options in taken.items():
        timm._preprocessing(options, tuple(options["input_size"][1:]), tag)  # It may refuse.
    on_hub = [tag for tag, options in taken.items() if options.get("hf_hub_id") == f"timm/{tag}"]
    print(
        f"\ntimm {about['version']}: {len(taken)} of {len(about['tags'])} tags, of which "
        f"{len(on_hub)} have a repository of their own. {len(listed)} architectures and "
        f"{len(about['forms'])} other forms differ from timm by at most {max(gaps.values()):.1e}."
    )
    assert len(on_hub) >= 200


@pytest.mark.network
@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "vit_small_patch14_dinov2.lvd142m",
        "vit_small_patch14_reg4_dinov2.lvd142m",
        "vit_base_patch32_clip_224.openai",
    ],
)
def test_real_weights_give_timms_outputs_from_the_same_files(name, tmp_path, peer_python):
    files = [tmp_path / "0.png", tmp_path / "1.png"]
    scene(0).resize((640, 427)).save(files[0])
    scene(1).resize((301, 400)).save(files[1])
    subprocess.run([peer_python, PEER_SCRIPT, tmp_path, name], check=True)
    model = vit_jax.load(f"hf:timm/{name}")
    found = model.outputs(np.stack([model.prepare(file) for file in files]))
    gap = np.abs(found - np.load(tmp_path / f"{name}.npy")).max()
    print(f"\n{name}: {gap:.1e}")
    assert gap < TOLERANCE
