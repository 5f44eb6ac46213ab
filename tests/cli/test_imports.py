"""Each of these libraries takes up to a second to import, so a command imports only its own."""

import subprocess
import sys

import pytest

import vit_jax
from tests.support import ROOT

SCRIPT = """
import sys
from vit_jax.cli import main
assert main(sys.argv[1:]) == 0
print(*sys.modules, sep="\\n")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "unneeded"),
    [
        ("compare {run}", "jax matplotlib orbax sklearn"),
        ("evaluate {run}", "matplotlib optax sklearn"),
        ("audit {images} --model={export}", "matplotlib optax orbax sklearn"),
    ],
)
def test_a_command_imports_no_library_that_it_does_not_use(
    words, unneeded, trained, colours, tmp_path
):
    export = tmp_path / "export"
    if "{export}" in words:
        vit_jax.save(vit_jax.load(trained), export)
    words = [word.format(run=trained, images=colours, export=export) for word in words.split()]
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *words], cwd=ROOT, text=True)
    assert not set(unneeded.split()) & set(output.splitlines())
