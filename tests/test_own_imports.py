"""Each of the user's files runs the helpers that it names, as they read now."""

import importlib
import sys

import pytest

from vit_jax import own_code

KERNELS = {
    "import": "import helper\ndef gain(): return helper.GAIN",
    "from": "from helper import GAIN\ndef gain(): return GAIN",
    "late": "def gain():\n  import helper\n  return helper.GAIN",
    "by name": "import importlib\nh = importlib.import_module('helper')\ndef gain(): return h.GAIN",
    "through another": "import middle\ndef gain(): return middle.gain()",
    "package": "from parts import gain",
    "namespace": "from loose.inner import GAIN\ndef gain(): return GAIN",
    "own path": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/loose')\n"
    "import inner\ndef gain(): return inner.GAIN",
}


def write_arm(folder, form, gain):
    files = dict.fromkeys(("helper.py", "parts/inner.py", "loose/inner.py"), f"GAIN = {gain}")
    files |= {"mine.py": KERNELS[form], "middle.py": KERNELS["late"]}
    files["parts/__init__.py"] = "from .inner import GAIN\ndef gain(): return GAIN"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return f"{folder}/mine.py:gain"


@pytest.mark.parametrize("form", KERNELS)
def test_helpers_of_one_name_stay_apart_and_an_edit_is_run(form, tmp_path):
    path = list(sys.path)
    first, second = (own_code.find(write_arm(tmp_path / str(n), form, n)) for n in (1, 2))
    assert [first(), second(), first()] == [1, 2, 1]
    assert own_code.find(f"{tmp_path}/1/mine.py:gain") is first
    edited = own_code.find(write_arm(tmp_path / "1", form, 3))
    assert edited() == 3
    assert b"GAIN = 3" in own_code.files_behind([edited]).values()
    assert (sys.path, {"helper", "inner", "parts", "loose"} & sys.modules.keys()) == (path, set())


@pytest.mark.parametrize("imported_before", [False, True])
def test_a_package_on_the_path_is_recorded_and_read_again(tmp_path, monkeypatch, imported_before):
    (lab := tmp_path / "path/lab").mkdir(parents=True)
    (lab / "__init__.py").touch()
    (lab / "numbers.py").write_text("GAIN = 1")
    (tmp_path / "mine.py").write_text("from lab.numbers import GAIN\ndef gain(): return GAIN")
    monkeypatch.syspath_prepend(lab.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    try:
        if imported_before:
            importlib.import_module("lab.numbers")
        for value in (2, 3):
            (lab / "numbers.py").write_text(f"GAIN = {value}")
            gain = own_code.find(f"{tmp_path}/mine.py:gain")
            files = own_code.files_behind([gain])
            assert (gain(), files["lab/numbers.py"]) == (value, b"GAIN = %d" % value)
    finally:
        for name in ("lab", "lab.numbers"):
            sys.modules.pop(name, None)


def test_the_file_beside_goes_before_the_callers_module_of_that_name(tmp_path, monkeypatch):
    write_arm(tmp_path / "caller", "import", 7)
    monkeypatch.syspath_prepend(tmp_path / "caller")
    theirs = importlib.import_module("helper")
    try:
        assert own_code.find(write_arm(tmp_path / "arm", "import", 1))() == 1
        assert sys.modules["helper"] is theirs
    finally:
        del sys.modules["helper"]
