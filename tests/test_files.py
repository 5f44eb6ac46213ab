"""Writing files: drafts, failures and locks."""

import errno
import os
import subprocess
import sys

import filelock
import pytest

from tests.support import ROOT
from vit_jax import files
from vit_jax.messages import InputError, RunError, cannot_write
from vit_jax.text_files import relative_path

KILLED_WHILE_WRITING = """
import os, pathlib, sys
from vit_jax import files
os.fsync = lambda _: os._exit(9)
files.write_whole(pathlib.Path(sys.argv[1]), b"half")
"""


@pytest.mark.slow
def test_a_good_rerun_removes_the_draft_of_a_killed_write(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path / "a.html"], cwd=ROOT)
    assert [draft.read_bytes() for draft in tmp_path.iterdir()] == [b"half"]
    files.write_whole(tmp_path / "a.html", b"whole")
    assert os.listdir(tmp_path) == ["a.html"]


@pytest.mark.parametrize(
    ("name", "days_old", "stays"),
    [
        (f".a.{files._HOST}-{os.getppid()}.part", 0, True),
        (".a.00000000-999999999.part", 0, True),
        (".a.00000000-999999999.part", 2, False),
        (".download.part", 2, True),
    ],
    ids=["a live process", "another host", "another host long ago", "another program"],
)
def test_only_abandoned_drafts_are_removed(tmp_path, name, days_old, stays):
    draft = tmp_path / name
    draft.touch()
    written = draft.stat().st_mtime - days_old * 24 * 3600
    os.utime(draft, (written, written))
    files.write_whole(tmp_path / "b", b"whole")
    assert draft.exists() == stays


@pytest.mark.parametrize(
    ("number", "kind"),
    [
        (errno.EIO, RunError),
        (errno.EFBIG, RunError),
        (errno.EDQUOT, RunError),
        (errno.ENOSPC, RunError),
        (errno.EACCES, InputError),
        (errno.ENOTDIR, InputError),
    ],
)
def test_a_failed_write_is_bad_input_only_if_the_path_is_to_blame(number, kind):
    assert type(cannot_write("a.html", OSError(number, os.strerror(number)), "--out")) is kind


def test_a_path_on_another_windows_drive_stays_absolute(monkeypatch):
    import ntpath

    with monkeypatch.context() as windows:
        windows.setattr(os, "path", ntpath)
        other_drive = relative_path(r"D:\cats\a.jpg", r"C:\work")
        same_drive = relative_path(r"C:\cats\a.jpg", r"C:\work")
    assert (other_drive, same_drive) == (r"D:\cats\a.jpg", r"..\cats\a.jpg")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.6)


@pytest.mark.slow
def test_without_flock_a_lock_in_use_is_refused(tmp_path, no_flock):
    held = files.acquire_lock(tmp_path / ".lock")
    with pytest.raises(filelock.Timeout):
        files.acquire_lock(tmp_path / ".lock")
    held.release()


@pytest.mark.slow
def test_without_flock_the_lock_of_a_dead_host_is_taken_over(tmp_path, no_flock, capsys):
    with pytest.MonkeyPatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-node")
        held = files.acquire_lock(tmp_path / ".lock")
        left_behind = (tmp_path / ".lock.lease").read_bytes()
        held.release()
    (tmp_path / ".lock.lease").write_bytes(left_behind)
    lock = files.acquire_lock(tmp_path / ".lock")
    assert lock.is_locked
    assert "Waiting" in capsys.readouterr().err
    lock.release()
