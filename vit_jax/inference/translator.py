"""A translation model with its weights and tokenizer."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from flax.traverse_util import unflatten_dict

from vit_jax.config import stored_config
from vit_jax.data.text import parallel_text
from vit_jax.data.text.tokenizer import Tokenizer
from vit_jax.inference.text_runner import CPU_MICRO_BATCH, DEFAULT_BEAM, TextRunner
from vit_jax.messages import InputError, listed
from vit_jax.models import Transformer, specs
from vit_jax.models.special_tokens import EOS
from vit_jax.parallel.placement import Placement, Runtime
from vit_jax.workdir.metadata import Metadata, Weights

MAX_BEAM = 100


class Translator:
    """What `vit_jax.load` gives for a translation model."""

    def __init__(self, weights: Weights, metadata: Metadata, batch_size: int = 0) -> None:
        self.weights, self.metadata = weights, metadata
        self.module = cast(Transformer, specs.from_spec(metadata.model))
        self.variables = unflatten_dict(weights, sep="/")
        self.tokenizer = Tokenizer(**metadata.preprocessing)
        size = sum(array.nbytes for array in weights.values())
        config = stored_config(metadata.config)
        runtime = Runtime(fast_layers=config.runtime.fast_layers)
        placement = Placement.choose(runtime, CPU_MICRO_BATCH, size)
        placement = dataclasses.replace(placement, batch_size=batch_size)
        penalty = config.decode.length_penalty
        self._runner = TextRunner(self.module, self.tokenizer, placement, penalty)
        self._placed = placement.put_weights(self.variables)

    def translate(self, text: str | Iterable[str], beam: int = DEFAULT_BEAM) -> str | list[str]:
        """One sentence, or a list for several. An empty sentence gives an empty one."""
        encoded = [self.tokenizer.encode(s) for s in ([text] if isinstance(text, str) else text)]
        if refused := [f"sentence {n}" for n, tokens in enumerate(encoded, 1) if tokens is None]:
            raise InputError(f"{too_long(self)}:{listed(refused)}")
        outputs = [self.tokenizer.decode(tokens) for tokens in self.search(encoded, beam)]
        return outputs[0] if isinstance(text, str) else outputs

    def search(
        self, encoded: list[list[int] | None], beam: int, *, use_cache: bool = True
    ) -> list[list[int]]:
        """From tokens to tokens. None and an empty sentence give no tokens."""
        _check_beam(beam)
        real = {row: tokens for row, tokens in enumerate(encoded) if tokens and tokens != [EOS]}
        found = self._runner.search(self._placed, list(real.values()), beam, use_cache=use_cache)
        outputs = dict(zip(real, found, strict=True))
        return [outputs.get(row, []) for row in range(len(encoded))]

    def evaluate(
        self,
        source: str | Path | None = None,
        split: str | None = None,
        *,
        beam: int = DEFAULT_BEAM,
    ) -> dict[str, Any]:
        """Scores a split of a folder. By default, the test or val split that training scored."""
        _check_beam(beam)
        config = stored_config(self.metadata.config_for(split))
        data = config.data
        if source:
            found = parallel_text.open_parallel(
                str(source), (data.source_language, data.target_language)
            )
        else:
            found = parallel_text.experiment_pairs(data, config.rules)
        name = split or next((name for name in ("test", "val") if name in found), "train")
        if not found.get(name):
            raise InputError(f"There is no split {name!r}. Choose from {', '.join(found)}.")
        skip = data.skip_too_long
        pairs = parallel_text.encode_pairs(found[name], self.tokenizer, skip_too_long=skip)
        if not source:
            self.metadata.require_same_data(name, pairs.fingerprint())
        return {"split": name} | self._runner.score(self._placed, pairs, beam)


def _check_beam(beam: int) -> None:
    if not 1 <= beam <= MAX_BEAM:
        raise InputError(f"beam={beam} is not valid. It must be from 1 to {MAX_BEAM}.")


def too_long(model: Translator) -> str:
    return f"Past this model's limit of {model.tokenizer.max_length} tokens; split it up"
