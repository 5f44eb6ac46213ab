"""Searching and scoring over many sentences, for training and for a stored model alike."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.data.parallel_text import EncodedPairs
from vit_jax.data.special_tokens import PAD, SOS
from vit_jax.data.tokenizer import Tokenizer, padded
from vit_jax.models import Transformer
from vit_jax.models.decoding import beam_search
from vit_jax.runtime.forward import Forward
from vit_jax.runtime.placement import Placement

CPU_MICRO_BATCH = 32  # Sentences.
DEFAULT_BEAM = 5


def shifted(targets: jax.Array) -> jax.Array:
    """The decoder's input: <sos>, then each token that it should already have written."""
    return jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=SOS)


def token_losses(logits: jax.Array, targets: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """Cross-entropy with a target that spreads `smoothing` evenly over the vocabulary."""
    logits = logits.astype(jnp.float32)
    right = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - (1 - smoothing) * right - smoothing * logits.mean(-1)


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
        import sacrebleu

        sides = [padded(side, max(map(len, side))) for side in (pairs.sources, pairs.targets)]
        totals = self._totals(variables, lambda r: (sides[0][r], sides[1][r]), len(pairs.text))
        loss, accuracy = totals.sum(axis=0, dtype=float) / sum(map(len, pairs.targets))
        outputs = [self.tokenizer.decode(t) for t in self.search(variables, pairs.sources, beam)]
        references = pairs.text.targets
        cased, lower = (sacrebleu.BLEU(lowercase=flag, force=True) for flag in (False, True))
        return {
            "bleu": cased.corpus_score(outputs, [references]).score,
            "bleu_lowercase": lower.corpus_score(outputs, [references]).score,
            "chrf": sacrebleu.CHRF().corpus_score(outputs, [references]).score,
            "exact_match": float(np.mean(np.array(outputs) == np.array(references))),
            "loss": float(loss),
            "accuracy": float(accuracy),
            "examples": len(references),
            "signature": str(cased.get_signature()),
        }


def _by_length(sentences: list[list[int]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows and their tokens, padded to 16, 32, 64, ..., so that few shapes are compiled."""
    order = np.argsort([len(tokens) for tokens in sentences], kind="stable")
    lengths = np.array([max(16, 1 << (len(sentences[row]) - 1).bit_length()) for row in order])
    for length in np.unique(lengths):
        rows = order[lengths == length]
        yield rows, padded([sentences[row] for row in rows], length)
