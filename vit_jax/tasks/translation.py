"""Translation: predict each target token from the source and the true tokens before it."""

import collections
import unicodedata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.models.special_tokens import SOS


def shifted(targets: jax.Array) -> jax.Array:
    """The decoder's input: <sos>, then each token that it should already have written."""
    return jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=SOS)


def token_losses(logits: jax.Array, targets: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """Cross-entropy with a target that spreads `smoothing` evenly over the vocabulary."""
    logits = logits.astype(jnp.float32)
    right = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - (1 - smoothing) * right - smoothing * logits.mean(-1)


def loss(logits: jax.Array, targets: jax.Array, smoothing: float) -> dict[str, jax.Array]:
    """A value for each token."""
    right = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0] == logits.max(-1)
    return {"loss": token_losses(logits, targets, smoothing), "accuracy": right.astype(jnp.float32)}


def scores(outputs: list[str], references: list[str]) -> dict[str, Any]:
    import sacrebleu

    options: dict[str, Any] = {"tokenize": _words_by(references), "force": True}
    cased, lower = (sacrebleu.BLEU(lowercase=flag, **options) for flag in (False, True))
    return {
        "bleu": cased.corpus_score(outputs, [references]).score,
        "bleu_lowercase": lower.corpus_score(outputs, [references]).score,
        "chrf": sacrebleu.CHRF().corpus_score(outputs, [references]).score,
        "exact_match": float(np.mean(np.array(outputs) == np.array(references))),
        "signature": str(cased.get_signature()),
    }


def _words_by(references: list[str]) -> str:
    """BLEU counts words. In a script without spaces, a whole sentence would be one of them."""
    letters = collections.Counter(filter(str.isalpha, "".join(references)))
    scripts: collections.Counter[str] = collections.Counter()
    for letter, count in letters.items():
        scripts[unicodedata.name(letter, "?").split()[0]] += count
    others = ("HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
    unspaced = sum(scripts[name] for name in others)
    if scripts["CJK"] + unspaced <= 0.2 * letters.total():
        return "13a"
    return "char" if unspaced > 0.1 * scripts["CJK"] else "zh"
