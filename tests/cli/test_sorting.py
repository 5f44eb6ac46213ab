import json
import shutil

import pytest

from tests.support import ROOT, snapshot
from vit_jax.cli.sorting import Sorter, folder_names


def test_images_are_copied_once_and_nothing_is_overwritten(cli, trained, colours, tmp_path):
    images, out = shutil.copytree(colours / "test", tmp_path / "images"), tmp_path / "images/sorted"
    (out / "red").mkdir(parents=True)
    (out / "red/0.png").write_text("mine")
    flags = ["predict", trained, images, f"--sort-into={out}", "--min-probability=0", "--top-k=1"]
    lines = list(map(json.loads, cli(*flags, "--json")[1].splitlines()))
    assert (len(lines), len(lines[0]["labels"]), (out / "red/0.png").read_text()) == (12, 1, "mine")
    assert (out / "red/0 (2).png").read_bytes() == (images / "red/0.png").read_bytes()
    assert lines[0]["sorted_into"] == [str(out / "blue/0.png")]
    before = snapshot(tmp_path)
    assert (cli(*flags)[0], snapshot(tmp_path)) == (0, before)
    assert cli("predict", trained, images / "red", f"--sort-into={images}")[0] == 2


@pytest.mark.parametrize(
    ("tagged", "found", "folders"),
    [
        (False, {"probabilities": [0.9, 0.1]}, ["a"]),
        (False, {"probabilities": [0.09, 0.01]}, ["a"]),
        (False, {"probabilities": [0.7, 0.3]}, ["_unsure"]),
        (False, {"probabilities": [0.9, 0.1], "familiar": False}, ["_unfamiliar"]),
        (True, {"probabilities": [0.9, 0.85]}, ["a", "b"]),
    ],
)
def test_the_unsure_and_the_unfamiliar_are_apart(tmp_path, tagged, found, folders):
    sorter = Sorter(tmp_path, folder_names(["a", "b"]), tagged, 0.8, link=True)
    sorter.put(str(ROOT / "main.py"), found | {"labels": ["a", "b"]})
    assert sorted(x.parent.name for x in tmp_path.glob("*/*") if x.is_symlink()) == folders


def test_each_class_gets_one_folder_of_its_own():
    names = folder_names(["../up", "..", "a/b", "a_b", "A_B", "_unsure", "nul"])
    assert list(names.values()) == [
        "_._up",
        "__",
        "a_b",
        "a_b (2)",
        "A_B (3)",
        "_unsure (2)",
        "nul_",
    ]
