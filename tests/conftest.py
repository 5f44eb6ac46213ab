import atexit
import gc
import os
import shutil
import socket
import tempfile
from unittest import mock

import jax
import pytest
from hypothesis import HealthCheck, settings

import vit_jax
from tests import support

# Through the environment, so that the tests' subprocesses get them too.
os.environ["ANNOTATED_VIT_CACHE"] = tempfile.mkdtemp(prefix="vit-tests-")
atexit.register(shutil.rmtree, os.environ["ANNOTATED_VIT_CACHE"], ignore_errors=True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling is nearly all of the tests' time.
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer knows.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest" if support.ON_GPU else None)
gc.set_threshold(100_000)  # As the command does.

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """An image folder whose classes differ in colour: 30 images to train on, and 12 to test."""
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
def cut_network(monkeypatch):
    """Once this is called, a connection or a name look-up fails the test."""

    def cut():
        monkeypatch.setattr(socket.socket, "connect", refuse)
        monkeypatch.setattr(socket, "getaddrinfo", refuse)

    refuse = mock.Mock(side_effect=OSError("local data needs no network"))
    yield cut
    refuse.assert_not_called()  # A library may have swallowed the error.


@pytest.fixture
def peer_python():
    """A Python with PyTorch, which is best kept out of this environment."""
    if not os.environ.get("PEER_PYTHON"):
        pytest.skip("set PEER_PYTHON to a Python that has torch (see CONTRIBUTING.md)")
    return os.environ["PEER_PYTHON"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs the browser extra")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
