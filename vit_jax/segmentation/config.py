"""Checks the config keys that say how masks are found and read."""

from collections.abc import Iterator

from ml_collections import ConfigDict

from vit_jax.config.builders import task_class
from vit_jax.config.keys import changed
from vit_jax.segmentation.keys import KEYS


def problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    if task_class(config.task).labels != "masks":
        yield f"{', '.join(changed(config, *KEYS))} is for --config=segmentation."
    for key in ("images", "masks"):
        pattern = config.data[key]
        if pattern.removesuffix(".*").count("*") > 1 and not pattern.endswith(".json"):
            yield (
                f"data.{key}={pattern} must have only one *, for the stem that an image shares "
                "with its mask. Leave out the folders that vary."
            )
