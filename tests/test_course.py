"""The exercises' checks: the model that they ask for is the library's, and a slip gets its hint."""

import functools
import importlib

import jax
import numpy as np
import pytest

from tests.support import ROOT, assert_close, random_variables
from vit_jax.models import ViT


@pytest.fixture
def pieces(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/lessons")
    return importlib.import_module("pieces")


def test_the_students_vit_is_the_librarys(pieces):
    p, image, vit = pieces.first_params(8), pieces.drawn(0, x=(8, 8, 1))["x"], ViT(10, 4, 8, 2, 4)

    def given(path, x):
        first, *_, layer, last = (part.key for part in (path[1], *path[-2:]))
        own = p["blocks"][int(first[-1])] if first.startswith("block") else p
        name = {"kernel": layer, "cls_token": "class", "positions": last}.get(last)
        return own[name].reshape(x.shape) if name else np.full_like(x, last == "scale")

    variables = jax.tree.map_with_path(given, random_variables(vit, image[None], train=False))
    theirs = jax.jit(functools.partial(vit.apply, train=False))(variables, image[None])[0]
    assert_close(jax.jit(pieces.vit)(p, image), theirs, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["attention", "block", "embedding", "vit"])
def test_each_slip_gets_its_own_hint(pieces, piece):
    right = getattr(pieces, f"_{piece}", pieces.vit)
    for slip, hint in getattr(pieces, piece.upper()).items():
        with pytest.raises(AssertionError) as error:
            getattr(pieces, f"check_{piece}")(functools.partial(right, slip=slip))
        assert str(error.value) == hint


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda x: None, "returns nothing"),
        (lambda x: x.T, "wrong way round"),
        (lambda x: -2 * x, "-2 times"),
        (lambda x: x + (x == 4), "At [1, 1] it is 5, and should be 4."),
        (lambda x: x @ x, "Print each array's shape"),
    ],
)
def test_a_wrong_answer_gets_one_line_in_words(pieces, capsys, answer, words):
    course, x = importlib.import_module("course"), np.arange(6).reshape(2, 3)
    course.checks(answer)(lambda answer: course.same(answer(x), x))
    (line,) = capsys.readouterr().out.splitlines()
    assert words in line
