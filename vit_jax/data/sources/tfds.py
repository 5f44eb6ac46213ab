"""`tfds:NAME`: an image dataset of TensorFlow Datasets, read by index in any of its formats."""

import contextlib
import functools
import hashlib
import io
import os
import re
import shutil
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import filelock
import jax
import numpy as np

from vit_jax.cache import Arrays, cached_arrays, digest
from vit_jax.data.decoding import DecodeOptions, read_image
from vit_jax.data.examples import Examples, Source
from vit_jax.data.sources.indexed import identities_of
from vit_jax.data.sources.names import SPLIT_NAMES
from vit_jax.messages import InputError, cannot_write, progress_bar, say
from vit_jax.tensorflow import import_tensorflow

_NAME = re.compile(r"(\w+)(?:/(\w[\w.-]*))?(?::(\d+\.\d+\.\d+))?")


def open_tfds(name: str, archive: str = "") -> Source:
    """Downloads the dataset on first use. Once its labels are cached, TFDS is not even imported."""
    folder = folder_of(name, archive)
    identity = digest(identities_of(sorted(filter(Path.is_file, folder.iterdir()))))
    reader = _Reader(folder, identity)
    try:
        labels = cached_arrays(digest("tfds labels", identity), reader.labels)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The TFDS data in {folder} cannot be read ({error}). "
            "Delete that folder to have it prepared again."
        ) from error
    class_names = labels.pop("class names").tolist()
    splits = {}
    for split, values in labels.items():
        rows = np.flatnonzero(values >= 0)  # Test splits whose labels are secret have -1.
        if len(rows):
            names = [f"tfds:{name}/{split}/{row}" for row in rows]
            splits[SPLIT_NAMES.get(split, split)] = Examples(
                names,
                values[rows],
                class_names,
                reader.image,
                reader.stamp,
                identities=frozenset([identity]),
                curated=True,
            )
    return splits


def folder_of(name: str, archive: str = "") -> Path:
    return _prepared_folder(name, _data_dir()) or download(name, _data_dir(), archive)


def is_prepared(name: str) -> bool:
    return _prepared_folder(name, _data_dir()) is not None


def _data_dir() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def _prepared_folder(name: str, data_dir: Path) -> Path | None:
    """The newest prepared version. A dataset with configs needs TFDS to name its default one."""
    if not (match := _NAME.fullmatch(name)):
        raise InputError(f"tfds:{name} is not valid. Write tfds:NAME or tfds:NAME/CONFIG:VERSION.")
    dataset, config, version = match.groups(default="")
    infos = (data_dir / dataset / config).glob(f"{version or '*'}/dataset_info.json")
    versions = [info.parent for info in infos if re.fullmatch(r"\d+\.\d+\.\d+", info.parent.name)]
    return max(versions, key=lambda path: tuple(map(int, path.name.split("."))), default=None)


class _Reader:
    def __init__(self, folder: Path, identity: str) -> None:
        self.folder, self.identity = folder, identity
        self._records: dict[str, Any] = {}

    @functools.cached_property
    def builder(self) -> Any:
        return import_tfds().builder_from_directory(self.folder)

    @functools.cached_property
    def keys(self) -> tuple[str, str]:
        """The names of the image and of its label."""
        return image_and_label(self.builder.info)

    def labels(self) -> Arrays:
        label = self.keys[1]
        arrays = {"class names": np.array(self.builder.info.features[label].names)}
        for split, info in self.builder.info.splits.items():
            rows = progress_bar(range(info.num_examples), desc=f"Indexing {split}", leave=False)
            values = [self._features(split, row)[label].int64_list.value[0] for row in rows]
            arrays[split] = np.array(values, np.int32)
        return arrays

    def image(self, id: str, reading: DecodeOptions) -> Any:
        return read_image(io.BytesIO(self.encoded(id)), reading)

    def stamp(self, id: str) -> tuple[str, ...]:
        return self.identity, *id.split("/")[-2:]

    def encoded(self, id: str) -> bytes:
        *_, split, row = id.split("/")
        return self._features(split, int(row))[self.keys[0]].bytes_list.value[0]

    @functools.cached_property
    def _parse(self) -> Any:
        from tensorflow_datasets.proto import tf_example_pb2

        return tf_example_pb2.Example.FromString

    def _features(self, split: str, row: int) -> Any:
        if split not in self._records:
            tfds, info = import_tfds(), self.builder.info
            if info.file_format in (None, tfds.core.FileFormat.TFRECORD):
                self._records[split] = _TFRecords(
                    info.splits[split].filepaths, digest(self.identity, split)
                )
            else:
                raw = tfds.decode.DeserializeMethod.RAW_BYTES
                self._records[split] = self.builder.as_data_source(split, deserialize_method=raw)
        return self._parse(self._records[split][row]).features.feature


class _TFRecords:
    """Records by index. TFDS reads this format only in sequence, which rules out exact resume.

    A record is its length (8 bytes), a checksum (4), the data, and another checksum (4).
    """

    def __init__(self, paths: Sequence[os.PathLike[str]], key: str) -> None:
        self.paths = list(map(os.fspath, paths))
        shards = map(self._index, range(len(paths)))
        self.offsets = cached_arrays(key, lambda: {"offsets": np.concatenate(list(shards))})[
            "offsets"
        ]

    def _index(self, shard: int) -> np.ndarray:
        offsets, start = [], 0
        with open(self.paths[shard], "rb") as file:
            while header := file.read(12):
                (length,) = struct.unpack("<Q4x", header)
                offsets.append((shard, start + 12, length))
                start = file.seek(start + length + 16)
        return np.array(offsets, np.int64).reshape(-1, 3)

    def __getitem__(self, row: int) -> bytes:
        shard, start, length = self.offsets[row].tolist()
        with open(self.paths[shard], "rb", buffering=0) as file:
            file.seek(start)
            return file.read(length)


# A TFDS dataset's first use: fetching it, with ways round a slow host, and preparing it.


STALL_SECONDS = 60.0


def import_tfds() -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    # Otherwise TFDS asks a cloud bucket about local data, and hangs for minutes when offline.
    gcs_utils._is_gcs_disabled = True
    return tfds


def image_and_label(info: Any) -> tuple[str, str]:
    """The names of those two features. Some datasets name a third, such as the file's name."""
    kinds, named = import_tfds().features, tuple(info.supervised_keys or ("image", "label"))[:2]
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    found = [features.get(key) if isinstance(key, str) else None for key in named]
    if len(found) != 2 or not all(map(isinstance, found, (kinds.Image, kinds.ClassLabel))):
        raise InputError(
            f"tfds:{info.name} has the features {', '.join(features)}. "
            "Choose a dataset with one image and one class label for each example."
        )
    return named[0], named[1]


def download(name: str, data_dir: Path, archive: str) -> Path:
    """Returns the prepared dataset's folder. `archive` is the user's own file or URL, if any."""
    tfds = import_tfds()
    try:
        tfds.builder_cls(name.split("/")[0].split(":")[0])
        builder = tfds.builder(name, data_dir=data_dir)
    except (tfds.core.DatasetNotFoundError, ValueError, AssertionError) as error:
        raise InputError(
            f"tfds:{name} is not in {data_dir}, and TFDS does not offer it "
            f"({str(error).splitlines()[0]}). Check the name, and TFDS_DATA_DIR."
        ) from error
    image_and_label(builder.info)
    if builder.is_prepared():
        return Path(builder.data_dir)
    try:
        lock = filelock.FileLock(data_dir / "downloads" / f"{builder.name}.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            say(f"Waiting for another process, which is getting tfds:{name}.")
            lock.acquire()
    except OSError as error:
        raise cannot_write(data_dir, error, "TFDS_DATA_DIR") from error
    try:
        if not builder.is_prepared():
            _prepare(builder, name, data_dir / "downloads" / "manual", archive)
    finally:
        lock.release()
    return Path(builder.data_dir)


def _files_of(builder: Any) -> dict[str, Any]:
    """TFDS lists the files of all of a dataset's configs. The builder asks only for its own."""
    files = {url: info for url, info in (builder.url_infos or {}).items() if info.filename}
    manager = mock.Mock()
    manager.download.side_effect = manager.download_and_extract.side_effect = StopIteration
    with contextlib.suppress(Exception):
        builder._split_generators(manager)
    calls = [call.args for call in manager.mock_calls if call[0].startswith("download")]
    asked = {getattr(leaf, "url", leaf) for leaf in jax.tree.leaves(calls)}
    return {url: info for url, info in files.items() if url in asked} or files


def _prepare(builder: Any, name: str, manual: Path, archive: str) -> None:
    import_tensorflow()
    tfds, files = import_tfds(), _files_of(builder)
    if archive and len(files) != 1:
        raise InputError(f"data.archive names one file, but {name} has more. Put them in {manual}.")
    ways_round = (
        f"Ways round it:\n"
        f"  - use a copy or a mirror of your own: --config.data.archive=FILE_OR_URL\n"
        f"  - put {', '.join(str(i.filename) for i in [*files.values()][:3]) or 'the files'} "
        f"in {manual}\n"
        f"  - train with no download: --config=quickstart"
    )
    try:
        # TFDS's own downloader never times out, and starts again from nothing after a cut.
        # It is left with what needs more than one plain request.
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
