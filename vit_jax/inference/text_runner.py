"""Searching and scoring over many sentences, for training and for a stored model alike."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.data.text.parallel_text import EncodedPairs
from vit_jax.data.text.tokenizer import Tokenizer, padded
from vit_jax.models import Transformer
from vit_jax.models.decoding import beam_search
from vit_jax.models.special_tokens import PAD
from vit_jax.parallel.forward import Forward
from vit_jax.parallel.placement import Placement
from vit_jax.tasks import translation
from vit_jax.tasks.translation import shifted, token_losses

CPU_MICRO_BATCH = 32  # Sentences.
DEFAULT_BEAM = 5


class TextRunner:
    def __init__(
        self, module: Transformer, tokenizer: Tokenizer, placement: Placement, length_penalty: float
    ) -> None:
        self.tokenizer = tokenizer

        @functools.cache
        def searcher(beams: int, use_cache: bool) -> Forward:
            options: Any = {
                "beams": beams,
                "length_penalty": length_penalty,
                "use_cache": use_cache,
            }
            return Forward(
                lambda v, source: beam_search(module, v, source, **options)[0], placement
            )

        def totals(variables: Any, pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            source, target = pair
            logits: Any = module.apply(variables, source, shifted(target), train=False)
            values = jnp.stack([token_losses(logits, target), logits.argmax(-1) == target], -1)
            return jnp.where((target != PAD)[..., None], values, 0).sum(axis=1)

        self._searcher, self._totals = searcher, Forward(totals, placement)

    def search(
        self, variables: Any, sources: list[list[int]], beam: int, *, use_cache: bool = True
    ) -> list[list[int]]:
        outputs: list[list[int]] = [[] for _ in sources]
        for rows, array in _by_length(sources):
            found = self._searcher(beam, use_cache)(variables, array.__getitem__, len(rows))
            for row, tokens in zip(rows, found, strict=True):
                outputs[row] = tokens[tokens != PAD].tolist()
        return outputs

    def score(self, variables: Any, pairs: EncodedPairs, beam: int) -> dict[str, Any]:
        """`loss` and `accuracy` are for each token, given the true ones before it."""
        sides = [padded(side, max(map(len, side))) for side in (pairs.sources, pairs.targets)]
        totals = self._totals(variables, lambda r: (sides[0][r], sides[1][r]), len(pairs.text))
        loss, accuracy = totals.sum(axis=0, dtype=float) / sum(map(len, pairs.targets))
        outputs = [self.tokenizer.decode(t) for t in self.search(variables, pairs.sources, beam)]
        given = {"loss": float(loss), "accuracy": float(accuracy), "examples": len(outputs)}
        return translation.scores(outputs, pairs.text.targets) | given


def _by_length(sentences: list[list[int]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows and their tokens, padded to 16, 32, 64, ..., so that few shapes are compiled."""
    order = np.argsort([len(tokens) for tokens in sentences], kind="stable")
    lengths = np.array([max(16, 1 << (len(sentences[row]) - 1).bit_length()) for row in order])
    for length in np.unique(lengths):
        rows = order[lengths == length]
        yield rows, padded([sentences[row] for row in rows], length)
