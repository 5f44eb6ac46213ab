"""Beam search: keep the few best beginnings of a translation, and extend them a token at a time.

A search with one beam is greedy search.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.data.special_tokens import PAD
from vit_jax.translation.transformer import Transformer


def output_limit(source_length: Any) -> Any:
    """A search that never chooses <eos> is ended after this many tokens."""
    return 2 * source_length + 10


class _Beams(NamedTuple):
    position: Array
    tokens: Array  # [batch, beams, 1 + limit]: <sos>, the tokens so far, then padding.
    log_probability: Array  # [batch, beams]
    ended: Array  # [batch, beams]
    caches: Any  # Each block's keys and values, [batch * beams, limit, heads, head_dim].
    best_tokens: Array  # [batch, 1 + limit]: the best that has ended, even if it left the beam.
    best_score: Array  # [batch]


def beam_search(
    module: Transformer,
    variables: Any,
    source: Int[Array, "batch source"],
    *,
    sos: int,
    eos: int,
    unknown: int,
    beams: int = 5,
    length_penalty: float = 1.0,
    use_cache: bool = True,
) -> tuple[Int[Array, "batch output"], Float[Array, " batch"]]:
    """Returns each sentence's best translation, ending in <eos> and padding, and its score.

    `sos`, `eos` and `unknown` are the vocabulary's numbers for those tokens.
    The score is log probability / length ** length_penalty, where the length counts <eos> and not
    <sos>. Every token lowers the probability, so without a penalty short outputs would win.
    """
    batch = len(source)
    limit = output_limit(source.shape[1])
    apply: Any = functools.partial(module.apply, variables)
    encoded = apply(source, train=False, method="encode")
    # A sentence's limit follows from its unpadded length, so the rest of the batch changes nothing.
    last_position = output_limit((source != PAD).sum(axis=1))[:, None, None] - 1
    vocabulary = jnp.arange(module.vocab_size)[None, None]
    rows = jnp.arange(batch)[:, None]

    def next_token(state: _Beams) -> tuple[Array, Any]:
        tokens = state.tokens.reshape(batch * beams, -1)
        at = state.position
        if use_cache:
            newest = tokens[:, at, None]
            x, caches = apply(newest, *encoded, state.caches, at, train=False, method="decode")
        else:  # Every earlier token is computed again, to the same result.
            x, _ = apply(tokens, *encoded, train=False, method="decode")
            x = x[:, at, None]
            caches = None
        logits = apply(x, method="logits").reshape(batch, beams, -1)
        return jax.nn.log_softmax(logits.astype(jnp.float32)), caches

    def extend(state: _Beams) -> _Beams:
        log_probabilities, caches = next_token(state)  # [batch, beams, vocab]
        word = (vocabulary != PAD) & (vocabulary != sos) & (vocabulary != unknown)
        allowed = jnp.where(state.position >= last_position, vocabulary == eos, word)
        gain = jnp.where(allowed, log_probabilities, -jnp.inf)
        # A beam that has ended keeps its place, by adding padding at no cost.
        gain = jnp.where(state.ended[..., None], jnp.where(vocabulary == PAD, 0, -jnp.inf), gain)
        totals = state.log_probability[..., None] + gain
        lengths = (state.tokens != PAD).sum(axis=-1) - state.ended
        scores = totals / (lengths**length_penalty)[..., None]

        scores, choice = jax.lax.top_k(scores.reshape(batch, -1), beams)
        parent, token = jnp.divmod(choice, module.vocab_size)
        tokens = state.tokens[rows, parent].at[:, :, state.position + 1].set(token)
        ended = (token == eos) | (token == PAD) | (scores == -jnp.inf)
        ending = jnp.where(token == eos, scores, -jnp.inf)
        better = ending.max(axis=1) > state.best_score
        leader = tokens[rows[:, 0], ending.argmax(axis=1)]
        return _Beams(
            state.position + 1,
            tokens,
            totals[rows, parent, token],
            ended,
            jax.tree.map(lambda x: x[(rows * beams + parent).ravel()], caches),
            jnp.where(better[:, None], leader, state.best_tokens),
            jnp.maximum(ending.max(axis=1), state.best_score),
        )

    empty = jnp.zeros((batch * beams, limit, module.num_heads, module.width // module.num_heads))
    tokens = jnp.full((batch, beams, 1 + limit), PAD).at[:, :, 0].set(sos)
    first = _Beams(
        position=jnp.array(0),
        tokens=tokens,
        # All beams start alike. Only one may count, or they would all choose the same token.
        log_probability=jnp.full((batch, beams), -jnp.inf).at[:, 0].set(0),
        ended=jnp.zeros((batch, beams), bool),
        caches=[(empty, empty)] * module.depth if use_cache else None,
        best_tokens=tokens[:, 0],
        best_score=jnp.full(batch, -jnp.inf, jnp.float32),
    )
    final = jax.lax.while_loop(lambda s: ~s.ended.all() & (s.position < limit), extend, first)
    return final.best_tokens[:, 1:], final.best_score
