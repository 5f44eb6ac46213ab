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
from PIL import Image

from vit_jax.cache import Arrays, cached_arrays, digest, file_stamp
from vit_jax.data.images.examples import SPLIT_NAMES, Examples, Source
from vit_jax.data.images.pictures import Reading, read_picture
from vit_jax.data.images.tfds_download import download, import_tfds, picture_and_label
from vit_jax.messages import InputError, progress_bar

_NAME = re.compile(r"(\w+)(?:/(\w[\w.-]*))?(?::(\d+\.\d+\.\d+))?")


def open_tfds(name: str, archive: str = "") -> Source:
    """Downloads the dataset on first use. Once its labels are cached, TFDS is not even imported."""
    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    folder = _prepared_folder(name, data_dir) or download(name, data_dir, archive)
    stamp = digest([(file.name, file_stamp(file)) for file in sorted(folder.iterdir())])
    reader = _Reader(folder)
    try:
        labels = cached_arrays(digest("tfds labels", str(folder), stamp), reader.labels)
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
            examples = Examples(names, values[rows], reader.picture, lambda _: stamp)
            splits[SPLIT_NAMES.get(split, split)] = examples
    return Source(class_names, splits)


def _prepared_folder(name: str, data_dir: Path) -> Path | None:
    """The newest prepared version. A dataset with configs needs TFDS to name its default one."""
    if not (match := _NAME.fullmatch(name)):
        raise InputError(f"tfds:{name} is not valid. Write tfds:NAME or tfds:NAME/CONFIG:VERSION.")
    dataset, config, version = match.groups(default="")
    infos = (data_dir / dataset / config).glob(f"{version or '*'}/dataset_info.json")
    versions = [info.parent for info in infos if re.fullmatch(r"\d+\.\d+\.\d+", info.parent.name)]
    return max(versions, key=lambda path: tuple(map(int, path.name.split("."))), default=None)


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._records: dict[str, Any] = {}

    @functools.cached_property
    def builder(self) -> Any:
        return import_tfds().builder_from_directory(self.folder)

    @functools.cached_property
    def keys(self) -> tuple[str, str]:
        """The names of the picture and of its label."""
        return picture_and_label(self.builder.info)

    def labels(self) -> Arrays:
        label = self.keys[1]
        arrays = {"class names": np.array(self.builder.info.features[label].names)}
        for split, info in self.builder.info.splits.items():
            rows = progress_bar(range(info.num_examples), desc=f"Indexing {split}", leave=False)
            values = [self._features(split, row)[label].int64_list.value[0] for row in rows]
            arrays[split] = np.array(values, np.int32)
        return arrays

    def picture(self, name: str, reading: Reading) -> Image.Image:
        *_, split, row = name.split("/")
        encoded = self._features(split, int(row))[self.keys[0]].bytes_list.value[0]
        return read_picture(io.BytesIO(encoded), reading)

    @functools.cached_property
    def _parse(self) -> Any:
        from tensorflow_datasets.proto import tf_example_pb2

        return tf_example_pb2.Example.FromString

    def _features(self, split: str, row: int) -> Any:
        if split not in self._records:
            tfds, info = import_tfds(), self.builder.info
            if info.file_format in (None, tfds.core.FileFormat.TFRECORD):
                self._records[split] = _TFRecords(info.splits[split].filepaths)
            else:
                raw = tfds.decode.DeserializeMethod.RAW_BYTES
                self._records[split] = self.builder.as_data_source(split, deserialize_method=raw)
        return self._parse(self._records[split][row]).features.feature


class _TFRecords:
    """Records by index. TFDS reads this format only in sequence, which rules out exact resume.

    A record is its length (8 bytes), a checksum (4), the data, and another checksum (4).
    """

    def __init__(self, paths: Sequence[os.PathLike[str]]) -> None:
        self.paths = list(map(os.fspath, paths))
        self.places = np.concatenate([self._index(shard) for shard in range(len(paths))])

    def _index(self, shard: int) -> np.ndarray:
        places, start = [], 0
        with open(self.paths[shard], "rb") as file:
            while header := file.read(12):
                (length,) = struct.unpack("<Q4x", header)
                places.append((shard, start + 12, length))
                start = file.seek(start + length + 16)
        return np.array(places, np.int64).reshape(-1, 3)

    def __getitem__(self, row: int) -> bytes:
        shard, start, length = self.places[row].tolist()
        with open(self.paths[shard], "rb", buffering=0) as file:
            file.seek(start)
            return file.read(length)
