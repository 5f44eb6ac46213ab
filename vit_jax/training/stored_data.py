"""What a run that has begun stored about its data, so that it resumes on the very same examples."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vit_jax.config.keys import flatten
from vit_jax.data.examples import Examples, Source
from vit_jax.data.joining import joined
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.runtime import hosts
from vit_jax.workdir import runs, same_run
from vit_jax.workdir.metadata import Metadata
from vit_jax.workdir.splits import StoredSplits


@dataclasses.dataclass(frozen=True)
class StoredData:
    splits: StoredSplits
    preprocessing: dict[str, Any]
    # While the files are the same, these stay, whatever today's decoders make of the files.
    fingerprints: dict[str, str]


def stored_data(
    config: ConfigDict, workdir: Path | None, read_splits: Callable[[Metadata], StoredSplits | None]
) -> StoredData | None:
    """Returns what the run in the workdir stored, unless the config asks for other data."""

    def read() -> dict[str, Any] | None:
        metadata = runs.stored_run(workdir) if workdir else None
        splits = metadata and _has_same_data_keys(config, metadata) and read_splits(metadata)
        if not (metadata and splits):
            return None
        of_data = {n: x for n, x in metadata.inputs.items() if not n.endswith("'s weights")}
        return {"splits": vars(splits), "preprocessing": metadata.preprocessing, "inputs": of_data}

    found = hosts.on_primary(read)
    return found and StoredData(
        StoredSplits(**found["splits"]), found["preprocessing"], found["inputs"]
    )


def _has_same_data_keys(config: ConfigDict, metadata: Metadata) -> bool:
    before = flatten(metadata.as_config())
    return all(
        same_run.setting(key, value) == same_run.setting(key, before.get(key))
        for key, value in flatten(config).items()
        if key == "task" or key.startswith("data.")
    )


def resumed_packaged(
    config: ConfigDict, source: Source, workdir: Path
) -> tuple[Source, Preprocessing, dict[str, str], dict[str, int]] | None:
    """Returns a run's splits, preprocessing, fingerprints and counts, if its data is unchanged."""
    stored = stored_data(config, workdir, lambda _: StoredSplits.read(workdir))
    identities = {each for examples in source.values() for each in examples.identities}
    ids = {id for examples in source.values() for id in examples.ids}
    if not stored or not identities.issuperset(stored.splits.identities):
        return None
    if not all(map(ids.issuperset, stored.splits.ids.values())):
        return None
    splits = _selected(stored.splits, joined(source.values()))
    preprocessing = Preprocessing.from_json(stored.preprocessing)
    return splits, preprocessing, stored.fingerprints, stored.splits.left_out


def _selected(stored: StoredSplits, examples: Examples) -> Source:
    """Returns the listed splits, each read as these examples are."""
    return {
        name: dataclasses.replace(
            examples,
            ids=stored.ids[name],
            labels=np.array(labels, np.int32),
            class_names=stored.class_names,
            columns={key: np.array(x) for key, x in stored.columns[name].items()},
        )
        for name, labels in stored.labels.items()
    }
