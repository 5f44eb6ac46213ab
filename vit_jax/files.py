"""Paths that the user names, and writing files without losing any."""

import contextlib
import errno
import functools
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import psutil

from vit_jax.cache import digest
from vit_jax.messages import InputError, say


def local_path(name: str | Path, what: str) -> Path:
    """Returns an absolute path, and refuses a URL, which `Path` would take for a folder "gs:"."""
    if scheme := re.match(r"([A-Za-z][\w+.-]+):/", os.fspath(name)):
        raise InputError(
            f"{what} must be on this machine's file system, and {scheme[1]}:// is not supported. "
            "Mount the bucket (as gcsfuse does), or use a local folder and copy it."
        )
    return Path(name).expanduser().absolute()


# A file is written under a hidden name, its draft, and is renamed once it is whole.


DRAFT_PATTERN = ".*.part"
_HOST = digest(socket.gethostname())[:8]
_DAY_SECONDS = 24 * 3600


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file atomically: a reader sees the old file or the new one, never a part."""
    path = Path(os.path.realpath(path))  # A link stays a link.
    with drafted(path) as draft:
        with open(draft, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(path, draft)
        draft.replace(path)


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields a free name beside `path`, for a file or a folder that is removed at the end."""
    _remove_abandoned_drafts(path.parent)
    draft = path.with_name(f".{path.name[:48]}.{_HOST}-{os.getpid()}.part")
    remove(draft)  # A killed process may have had the same id.
    try:
        yield draft
    finally:
        remove(draft)


@functools.cache  # Once for each folder, since a command may write thousands of files in one.
def _remove_abandoned_drafts(folder: Path) -> None:
    """Removes the drafts of processes that were killed."""
    for draft in folder.glob(DRAFT_PATTERN):
        if writer := re.search(r"\.([0-9a-f]{8})-(\d{1,9})\.part$", draft.name):
            with contextlib.suppress(OSError):
                is_dead = writer[1] == _HOST and not psutil.pid_exists(int(writer[2]))
                # Another host's processes cannot be seen, so its drafts are judged by their age.
                is_old = time.time() - draft.stat().st_mtime > _DAY_SECONDS
                if is_dead or is_old:
                    remove(draft)


def remove(path: Path) -> None:
    """Removes a file or a folder, if there is one."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


# A lock that does not outlive its process.


LEASE_SECONDS = 60.0  # Network file systems may show a file's old attributes for about this long.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire_lock(file: Path) -> filelock.BaseFileLock:
    """Returns a lock that is held until its `release`. Raises `filelock.Timeout` if it is taken.

    The system frees an `flock` however its process ends. Some network file systems have none.
    There the lock is a lease: a file that its holder keeps touching, and that another process
    may take over once the touching has stopped.
    """
    lock = filelock.FileLock(file, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
        return lock
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lease = filelock.SoftFileLease(
        f"{file}.lease", thread_local=False, lease_duration=LEASE_SECONDS
    )
    try:
        lease.acquire(blocking=False)
    except filelock.Timeout:
        say(f"Waiting up to {LEASE_SECONDS:.0f} s to see whether {file} is still in use.")
        lease.acquire(timeout=1.25 * LEASE_SECONDS, poll_interval=LEASE_SECONDS / 60)
    return lease
