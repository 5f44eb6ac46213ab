"""Checks the config of a translation run."""

from collections.abc import Iterator

from ml_collections import ConfigDict

from vit_jax.config.architecture_checks import head_problems


def problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    yield from head_problems(config.model.width, config.model.num_heads)
    if own_module:
        yield "A module of your own is for classification. Leave it out for translation."
    if config.data.source_language == config.data.target_language:
        yield "data.source_language and data.target_language must differ: they name the files."
