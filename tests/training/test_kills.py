"""Real processes, really killed."""

import os
import random
import re
import signal
import subprocess
import time

import pytest

import vit_jax
from tests.support import (
    MAIN,
    ROOT,
    assert_equal,
    ctrl_c_at,
    last_state,
    logged,
    tiny_config,
    tiny_flags,
)
from vit_jax.workdir.checkpoints import Checkpoints

# Everything that has state: batch statistics, an EMA, Muon's and Adam's moments. It saves at every
# step, so that most kills land inside a save or the deletion of an old step.
STATEFUL = {"stem.channels": 4, "model.patch_size": 2, "model.dropout": 0.1, "train.ema_decay": 0.9}
STATEFUL |= {"optimizer.name": "muon", "train.log_every": 1, "train.checkpoint_every": 1}


def stop_once_it_trains(command, workdir, number, delay):
    """Returns the exit status and the messages."""
    before = Checkpoints(workdir).steps()
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as run:
        while run.poll() is None and Checkpoints(workdir).steps()[-1:] <= before[-1:]:
            time.sleep(0.005)
        time.sleep(delay)
        run.send_signal(number)
        messages = run.communicate()[1]
        return run.returncode, messages


@pytest.mark.slow
def test_a_failed_write_ends_cleanly_and_spares_the_checkpoint_before(colours, tmp_path):
    wide = {"model.width": 128}
    with ctrl_c_at(2):
        vit_jax.train(tiny_config(colours, wide), tmp_path)
    # Only a checkpoint's arrays pass 128 KiB, so the system fails the writes of Orbax's threads.
    flags = tiny_flags(colours, tmp_path, wide)
    limited = ["bash", "-c", 'ulimit -f 128 && exec "$@"', "-", *MAIN, *flags]
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # A cut .pyc would break later imports.
    failed = subprocess.run(limited, capture_output=True, text=True, env=env)
    assert failed.returncode == 1
    assert failed.stderr.splitlines()[-1].startswith("Error: Could not save step")
    assert "File too large. Fix that" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert last_state(tmp_path)["step"] == 2


@pytest.mark.slow
def test_a_sigterm_loses_nothing(trained, colours, tmp_path, cli):
    flags = tiny_flags(colours, tmp_path, {"train.checkpoint_every": 1})
    status, messages = stop_once_it_trains(MAIN + flags, tmp_path, signal.SIGTERM, 0)
    assert status == 143
    assert "Run the same command to resume" in messages
    assert cli(*flags)[0] == 0
    assert_equal(last_state(tmp_path), last_state(trained))
    assert logged(tmp_path) == logged(trained)


@pytest.mark.slow
def test_the_documented_determinism_flag_gives_the_same_bits_twice(colours, tmp_path):
    """A CPU gives them anyway, and checks only that XLA knows the flag."""
    (flag,) = re.findall(r"XLA_FLAGS=([^`]+)", (ROOT / "docs/reference/hardware.md").read_text())
    for name in "ab":
        command = MAIN + tiny_flags(colours, tmp_path / name, STATEFUL)
        subprocess.run(command, check=True, env=os.environ | {"XLA_FLAGS": flag})
    assert_equal(last_state(tmp_path / "a"), last_state(tmp_path / "b"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "kills"),
    [
        ("classification", 5),
        pytest.param("classification", 50, marks=pytest.mark.long),
        pytest.param("distillation", 5, marks=pytest.mark.long),
    ],
)
def test_kills_at_random_moments_lose_nothing(trained, colours, tmp_path, monkeypatch, task, kills):
    def command(workdir):
        options = STATEFUL | {"train.epochs": 2 * kills, "train.eval_every_epochs": kills}
        return MAIN + tiny_flags(
            colours, workdir, options | {"teacher": trained if task == "distillation" else ""}
        )

    assert_kills_lose_nothing(command, kills, tmp_path, monkeypatch)


def assert_kills_lose_nothing(command, kills, tmp_path, monkeypatch):
    """`command` gives the words of a training command for a workdir."""
    for name in ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):  # Compile as users do.
        monkeypatch.delenv(name, raising=False)
    moments = random.Random(0)
    broken = tmp_path / "broken"
    unbroken = tmp_path / "unbroken"
    subprocess.run(command(unbroken), check=True)
    for _ in range(kills):
        status, messages = stop_once_it_trains(
            command(broken), broken, signal.SIGKILL, moments.uniform(0, 0.4)
        )
        assert status == -signal.SIGKILL
        assert "damaged" not in messages
    subprocess.run(command(broken), check=True)
    assert_equal(last_state(broken), last_state(unbroken))
    assert logged(broken) == logged(unbroken)
