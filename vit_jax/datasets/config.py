"""Checks the config keys that say how to split a data set."""

from collections.abc import Iterator

from ml_collections import ConfigDict

from vit_jax.config.builders import task_class


def problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    if config.data.val_fraction and not config.data.hold_out:
        yield (
            "data.hold_out=false holds nothing out, and data.val_fraction asks for a val split. "
            "Leave out one of them."
        )
    if config.data.unlabelled and task_class(config.task).labels != "optional":
        yield "data.unlabelled is for --config=semi_supervised, simclr or mae."
