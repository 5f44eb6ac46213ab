"""A TFDS dataset's first use: fetching it, with ways round a slow host, and preparing it."""

import contextlib
import hashlib
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import filelock
import jax

from vit_jax.files import acquire_lock
from vit_jax.messages import InputError, cannot_write, progress_bar, say, say_once
from vit_jax.tensorflow import import_tensorflow, import_tfds

STALL_SECONDS = 60.0


def download(name: str, data_dir: Path, archive: str, check: Callable[[Any], object]) -> Path:
    """Returns the prepared dataset's folder. `archive` is the user's own file or URL, if any.

    `check` is given the dataset's info, and may refuse it before anything is fetched.
    """
    tfds = import_tfds()
    try:
        tfds.builder_cls(name.split("/")[0].split(":")[0])
        builder = tfds.builder(name, data_dir=data_dir)
    except (tfds.core.DatasetNotFoundError, ValueError, AssertionError) as error:
        raise InputError(
            f"tfds:{name} is not in {data_dir}, and TFDS does not offer it "
            f"({str(error).splitlines()[0]}). Check the name, and TFDS_DATA_DIR."
        ) from error
    check(builder.info)
    if builder.is_prepared():
        return Path(builder.data_dir)
    try:
        lock = _wait_for_lock(data_dir / "downloads" / f"{builder.name}.lock", name)
    except OSError as error:
        raise cannot_write(data_dir, error, "TFDS_DATA_DIR") from error
    try:
        if not builder.is_prepared():
            _prepare(builder, name, data_dir / "downloads" / "manual", archive)
    finally:
        lock.release()
    return Path(builder.data_dir)


def _wait_for_lock(file: Path, name: str) -> filelock.BaseFileLock:
    file.parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            return acquire_lock(file)
        except filelock.Timeout:
            say_once(f"Waiting for another process, which is getting tfds:{name}.")
            time.sleep(1)


class _RequestRecorder:
    """Takes the place of TFDS's download manager, and notes which URLs a builder asks for."""

    def __init__(self) -> None:
        self.urls: set[object] = set()

    def download(self, resources: Any) -> NoReturn:
        self.urls = {getattr(leaf, "url", leaf) for leaf in jax.tree.leaves(resources)}
        raise InterruptedError  # The builder cannot go on without the files.

    download_and_extract = download


def _files_of(builder: Any) -> dict[str, Any]:
    """Returns the files that a builder needs, by URL. TFDS lists those of all of its configs."""
    files = {url: info for url, info in (builder.url_infos or {}).items() if info.filename}
    recorder = _RequestRecorder()
    with contextlib.suppress(Exception):
        builder._split_generators(recorder)
    return {url: info for url, info in files.items() if url in recorder.urls} or files


def _prepare(builder: Any, name: str, manual: Path, archive: str) -> None:
    import_tensorflow()
    tfds = import_tfds()
    files = _files_of(builder)
    if archive and len(files) != 1:
        raise InputError(f"data.archive names one file, but {name} has more. Put them in {manual}.")
    ways_round = (
        "Other ways to go on:\n  - use a copy or a mirror of your own: "
        "--config.data.archive=FILE_OR_URL\n  - put "
        f"{', '.join(str(i.filename) for i in [*files.values()][:3]) or 'the files'} in "
        f"{manual}\n  - train with no download: --config=quickstart"
    )
    try:
        # TFDS's own downloader never times out, and starts again from nothing after a cut.
        # So `_fetch` gets a single file, and TFDS gets several, or a file on Google Drive.
        if len(files) == 1 and (archive or "drive.google.com" not in next(iter(files))):
            ((url, info),) = files.items()
            if not (manual / info.filename).exists():
                say(f"Fetching {archive or url}. If that is slow, press Ctrl-C. {ways_round}")
                _fetch(archive or url, manual / info.filename, int(info.size), info.checksum)
        options = tfds.download.DownloadConfig(try_download_gcs=False, manual_dir=manual)
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare(download_config=options)
    except Exception as error:
        raise InputError(
            f"Could not get tfds:{name}: {error}\nRunning again continues from here. {ways_round}"
        ) from error


def _fetch(origin: str, target: Path, size: int, sha256: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.part")
    if "://" not in origin:
        shutil.copyfile(Path(origin).expanduser(), partial)
    elif not partial.exists() or partial.stat().st_size < size:
        _continue_download(origin, partial, size)
    with open(partial, "rb") as file:
        intact = hashlib.file_digest(file, "sha256").hexdigest() == sha256
    if not intact:
        partial.unlink()
        raise ValueError(f"{origin} is not {target.name}: its SHA-256 differs from TFDS's record.")
    partial.replace(target)


def _continue_download(url: str, partial: Path, size: int) -> None:
    import requests

    with open(partial, "ab") as file:
        headers = {"Range": f"bytes={file.tell()}-", "Accept-Encoding": "identity"}
        with requests.get(url, headers=headers, stream=True, timeout=STALL_SECONDS) as response:
            response.raise_for_status()
            if response.status_code != requests.codes.partial_content:
                file.seek(0)
                file.truncate()
            with progress_bar(total=size, initial=file.tell(), unit="B", unit_scale=True) as bar:
                for chunk in response.raw.stream(2**16, decode_content=False):
                    bar.update(file.write(chunk))
