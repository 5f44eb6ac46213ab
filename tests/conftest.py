import atexit
import gc
import os
import shutil
import tempfile

import jax
import pytest
from hypothesis import settings

import vit_jax
from tests import support

# Through the environment, so that the tests' subprocesses get them too.
os.environ["ANNOTATED_VIT_CACHE"] = tempfile.mkdtemp(prefix="vit-tests-")
atexit.register(shutil.rmtree, os.environ["ANNOTATED_VIT_CACHE"], ignore_errors=True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling is nearly all of the tests' time.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest" if support.ON_GPU else None)
gc.set_threshold(100_000)  # As the command does.

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """An image folder whose classes differ in colour: 30 pictures to train on, and 12 to test."""
    root = tmp_path_factory.mktemp("colours")
    support.write_colours(root / "train", 10, seed=0)
    support.write_colours(root / "test", 4, seed=1)
    return root


@pytest.fixture(scope="session")
def trained(colours, tmp_path_factory):
    """A finished workdir. Tests that change it take `workdir`."""
    folder = tmp_path_factory.mktemp("trained")
    vit_jax.train(support.tiny_config(colours), folder)
    return folder


@pytest.fixture
def workdir(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, output and messages."""
    from vit_jax.cli import main

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def peer_python():
    """A Python with PyTorch, which is best kept out of this environment."""
    if not os.environ.get("PEER_PYTHON"):
        pytest.skip("set PEER_PYTHON to a Python that has torch (see CONTRIBUTING.md)")
    return os.environ["PEER_PYTHON"]
