"""Checks the config key that says how masks are read."""

from collections.abc import Iterator

from ml_collections import ConfigDict

from vit_jax.config.builders import task_class


def problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    if task_class(config.task).labels != "masks":
        yield f"data.ignore_index={config.data.ignore_index} is for --config=segmentation."
