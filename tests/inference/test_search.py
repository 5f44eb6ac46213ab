import json
import shutil
from unittest import mock

import numpy as np
import pytest

import vit_jax
from tests.support import assert_close, write_colours
from vit_jax.inference.image_runner import ImageRunner


def test_embed_writes_the_readable_and_computes_only_the_new(trained, tmp_path, cli):
    folder, out = write_colours(tmp_path / "data", 2, seed=7), tmp_path / "features.npz"
    assert cli("embed", trained, folder, f"--out={tmp_path}/first.npz")[0] == 0
    write_colours(folder / "more", 1, seed=8, classes=["red"])
    (folder / "red/0.png").rename(folder / "moved.png")
    shutil.copy(__file__, folder / "broken.png")
    with mock.patch.object(ImageRunner, "run", autospec=True, side_effect=ImageRunner.run) as run:
        status, _, err = cli("embed", trained, folder, f"--out={out}")
    assert [len(call.args[2]) for call in run.call_args_list] == [1]
    assert (status, "broken.png" in err) == (2, True)
    with np.load(out) as saved:
        assert len(saved["paths"]) == 7
        assert_close(saved["features"], vit_jax.load(trained).embed(saved["paths"].tolist()))


def test_search_ranks_by_the_cosine(trained, colours, cli):
    like, model = colours / "train/red/0.png", vit_jax.load(trained)
    out = cli("search", trained, colours / "test", f"--like={like}", "--top-k=5", "--json")[1]
    found = list(map(json.loads, out.splitlines()))
    assert found == vit_jax.search(model, colours / "test", like=like, top_k=5)
    assert ["/red/" in each["path"] for each in found] == [True] * 4 + [False]
    a, b = model.embed([like, found[-1]["path"]])
    assert found[-1]["score"] == pytest.approx(a @ b / np.sqrt(a @ a * (b @ b)), abs=1e-5)


@pytest.mark.parametrize("words", [("search", "--text=red"), ("predict", "--labels=red,blue")])
def test_words_need_a_text_tower(words, trained, colours, cli):
    status, _, err = cli(words[0], trained, colours, words[1])
    assert (status, "needs a model that also reads text" in err) == (2, True)


def test_search_passes_over_an_unreadable_image_only_when_asked(trained, tmp_path):
    folder = write_colours(tmp_path, 1, seed=7)
    shutil.copy(__file__, folder / "broken.png")
    with pytest.raises(vit_jax.InputError, match=r"broken\.png(.|\n)*--skip-unreadable"):
        vit_jax.search(trained, folder, like=folder / "red/0.png")
    assert (
        len(vit_jax.search(trained, folder, like=folder / "red/0.png", skip_unreadable=True)) == 3
    )
