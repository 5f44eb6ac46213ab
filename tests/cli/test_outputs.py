"""A command replaces only its own earlier output."""

import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure

from vit_jax.cli.outputs import FIGURE, PAGE, Output
from vit_jax.messages import InputError

SUFFIXES = ("npz", *PAGE, *FIGURE)


def write(file, command, size=1):
    output = Output.checked(str(file), command, SUFFIXES)
    if output.suffix == "npz":
        output.write_arrays(features=np.zeros(size))
    elif output.suffix in PAGE:
        output.write_page("<p>" * size)
    else:
        output.write_figure(Figure(figsize=(size, 1)))
    return file.read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_command_replaces_its_own_output(tmp_path, suffix):
    file = tmp_path / f"a.{suffix}"
    assert write(file, "explain") != write(file, "explain", size=10)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_command_spares_another_commands_output(tmp_path, suffix):
    before = write(file := tmp_path / f"a.{suffix}", "report")
    with pytest.raises(InputError, match="explain will not replace it"):
        write(file, "explain")
    assert file.read_bytes() == before


def test_a_large_output_is_known_as_the_commands_own(tmp_path):
    write(tmp_path / "a.npz", "embed", size=10**6)
    write(tmp_path / "a.npz", "embed")
    assert np.load(tmp_path / "a.npz")["features"].shape == (1,)


def test_an_empty_file_is_replaced(tmp_path):
    (tmp_path / "a.html").touch()
    assert write(tmp_path / "a.html", "report").startswith(b"<p>")


def test_a_file_that_appears_during_the_work_is_spared(tmp_path):
    output = Output.checked(str(tmp_path / "a.html"), "report", PAGE)
    output.path.write_text("mine")
    with pytest.raises(InputError):
        output.write_page("<p>")
    assert output.path.read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "name"),
    [("explain", "cat.jpg"), ("embed", "data.npz"), ("report", "a.html"), ("audit", "a.html")],
)
def test_no_command_replaces_a_users_file(cli, trained, colours, tmp_path, command, name):
    image = colours / "test/red/0.png"
    words = {"report": [trained], "audit": [colours, f"--model={trained}"]}
    mine = shutil.copyfile(image, tmp_path / name)
    status, _, err = cli(command, *words.get(command, [trained, image]), f"--out={mine}")
    assert (status, mine.read_bytes()) == (2, image.read_bytes())
    assert "choose another --out" in err
