"""`tfds:NAME`: an image dataset of TensorFlow Datasets, read by index in any of its formats."""

import functools
import io
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import Arrays, cached_arrays, digest
from vit_jax.data.decoding import DecodeOptions, read_image
from vit_jax.data.examples import SPLIT_NAMES, Examples, Source
from vit_jax.data.sources import identities_of
from vit_jax.messages import InputError, progress_bar
from vit_jax.tensorflow import import_tfds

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
    """Returns the prepared dataset's folder, and prepares the dataset if there is none."""
    if folder := _prepared_folder(name, _data_dir()):
        return folder
    from vit_jax.data.sources.tfds_download import download

    return download(name, _data_dir(), archive, check=image_and_label)


def is_prepared(name: str) -> bool:
    return _prepared_folder(name, _data_dir()) is not None


def _data_dir() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def _prepared_folder(name: str, data_dir: Path) -> Path | None:
    """Finds the newest prepared version. Only TFDS knows a dataset's default config."""
    if not (match := _NAME.fullmatch(name)):
        raise InputError(f"tfds:{name} is not valid. Write tfds:NAME or tfds:NAME/CONFIG:VERSION.")
    dataset, config, version = match.groups(default="")
    infos = (data_dir / dataset / config).glob(f"{version or '*'}/dataset_info.json")
    versions = [info.parent for info in infos if re.fullmatch(r"\d+\.\d+\.\d+", info.parent.name)]
    return max(versions, key=lambda path: tuple(map(int, path.name.split("."))), default=None)


class _Reader:
    """Reads a prepared dataset. TFDS is imported only for what is not cached."""

    def __init__(self, folder: Path, identity: str) -> None:
        self.folder = folder
        self.identity = identity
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
            tfds = import_tfds()
            info = self.builder.info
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
        cached = cached_arrays(key, lambda: {"offsets": np.concatenate(list(shards))})
        self.offsets = cached["offsets"]

    def _index(self, shard: int) -> np.ndarray:
        offsets = []
        start = 0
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


def image_and_label(info: Any) -> tuple[str, str]:
    """Returns the names of the image's feature and of the label's."""
    kinds = import_tfds().features
    # Some datasets name a third feature, such as the file's name.
    named = tuple(info.supervised_keys or ("image", "label"))[:2]
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    found = [features.get(key) if isinstance(key, str) else None for key in named]
    if len(found) != 2 or not all(map(isinstance, found, (kinds.Image, kinds.ClassLabel))):
        raise InputError(
            f"tfds:{info.name} has the features {', '.join(features)}. "
            "Choose a dataset with one image and one class label for each example."
        )
    return named[0], named[1]
