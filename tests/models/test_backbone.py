"""A model of the user's own is frozen, probed and explained like ours."""

import numpy as np
import pytest

import vit_jax
from tests.support import TINY
from vit_jax.models import ConvStem, ResNet, ViT
from vit_jax.models.backbone import Backbone

OWN = """
import flax.linen as nn
from vit_jax.models import EncoderBlock
class Net(nn.Module):
    num_classes: int
    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Conv(8, (2, 2), 2, name="cut")(x).reshape(len(x), -1, 8)
        for name in ("early", "late"):
            x = EncoderBlock(2, name=name)(x, train=train)
        return nn.Dense(self.num_classes, name="head")(x.mean(axis=1))
"""


def test_blocks_layers_and_grid():
    found = Backbone.of(ViT(3, 4, 8, 2, 2, registers=3), (8, 12))
    assert (found.blocks, found.grid) == ([("block_0",), ("block_1",)], (2, 3))
    names = ("positions", "block_1/attn/key/bias", "norm/scale", "head/bias")
    assert [found.layers[f"params/{name}"] for name in names] == [0, 2, 3, 3]
    assert Backbone.of(ResNet(3, ConvStem((4,), (0,))), (8, 8)).grid is None


@pytest.mark.slow
def test_an_own_model_is_frozen_probed_and_explained(colours, tmp_path, cli):
    (file := tmp_path / "mine.py").write_text(OWN)
    keys = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    keys |= {"data.source": colours, "train.epochs": 1}
    vit_jax.train(
        vit_jax.load_config("mini_vit", keys | {"model.name": f"{file}:Net"}),
        start := tmp_path / "start",
    )
    before = vit_jax.load(start, code=file).weights

    def changed(config, **more):
        kept = {
            k: x for k, x in keys.items() if config == "finetune" or k.startswith(("data", "run"))
        }
        config = vit_jax.load_config(config, kept | {"init_from": start} | more)
        vit_jax.train(config, workdir := tmp_path / config.transfer.method, code=file)
        after = vit_jax.load(workdir, code=file).weights
        return {n.split("/")[1] for n in before if not np.array_equal(before[n], after[n])}

    assert changed("finetune", **{"transfer.freeze_blocks": 1, "transfer.from_probe": False}) == {
        "late",
        "head",
    }
    assert changed("linear_probe", **{"augment.crop_padding": 0}) == {"head"}
    page = tmp_path / "page.html"
    assert (
        cli("explain", start, colours / "test/red/0.png", f"--out={page}", f"--code={file}")[0] == 0
    )
    assert "4 × 4 <b>patches</b>" in page.read_text(encoding="utf-8")  # noqa: RUF001
