import dataclasses
import html
import json
import re
import shutil

import numpy as np
import pytest

import vit_jax
from vit_jax.viz.figures import confusion_matrix
from vit_jax.workdir.metadata import Metadata

NAME = "<b>$^$ 猫"


def variant(trained, folder, changes, **fields):
    shutil.copytree(trained, folder)
    metadata = Metadata.read(folder)
    dataclasses.replace(metadata, config=metadata.config | changes, **fields).write(folder)
    return folder


@pytest.mark.slow
def test_a_report_on_seeds_an_unfinished_run_and_moved_data(cli, trained, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    for split in ("train", "test"):
        (data / split / "blue").rename(data / split / NAME)
    going = variant(
        trained, tmp_path / NAME, {"data.source": str(data)}, class_names=[NAME, "green", "red"]
    )
    (going / "results.json").unlink()
    seeds = [
        variant(trained, tmp_path / f"s{n}", {"seed": n, "data.source": "/gone"}) for n in (1, 2)
    ]
    for folder, accuracy in zip(seeds, (0.5, 0.7), strict=True):
        (folder / "results.json").write_text(json.dumps({"test_accuracy": accuracy}))

    assert cli("report", going, *seeds, f"--out={tmp_path}/r.html")[0] == 0
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert NAME not in page
    assert "<tr><td>&lt;b&gt;$^$ 猫<td>100.0%" in page
    assert "60.00% ± 14.14%" in page
    assert "<tr><td>seed<td>0<td>1<td>2" in page
    assert page.count("This run is unfinished") == page.count('alt="Confusion"') == 1
    assert page.count("needs the data is left out") == 2
    assert page.count('alt="Position similarity"') == 3
    assert all(
        link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="([^"]*)', page)
    )


def test_of_many_classes_the_matrix_names_the_most_confused():
    counts = 50 * np.eye(1000, dtype=int)
    counts[900, 700], counts[500, 999] = 50, 1
    scores = {"confusion": counts, "per_class": dict.fromkeys(map(str, range(1000)))}
    (axes,) = confusion_matrix(scores).axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert len(names) == 30
    assert names[-4:] == ["500", "700", "900", "999"]
    assert axes.images[0].get_array()[-2, -3] == 0.5


def test_other_data_shows_its_mistakes_by_name_with_the_surest_first(
    cli, trained, colours, tmp_path
):
    data = shutil.copytree(colours / "test", tmp_path / "data")
    (data / "red/0.png").rename(data / "blue/<i>.png")
    (data / "green/1.png").rename(data / "red/lost.png")
    assert cli("report", trained, f"--data={data}", f"--out={tmp_path}/r.html")[0] == 0
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    wrong = sorted(
        (data / "blue/<i>.png", data / "red/lost.png"),
        key=lambda file: -vit_jax.load(trained).predict(file).probabilities[0],
    )
    assert re.findall("<small>(.*?)</small>", page) == [html.escape(str(file)) for file in wrong]
    assert 'alt="Reliability"' in page
