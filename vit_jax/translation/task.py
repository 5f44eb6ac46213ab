"""Translation: its loss on each target token, BLEU, and beam search over many sentences."""

import collections
import functools
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vit_jax.data.special_tokens import EOS, PAD, SOS, UNKNOWN
from vit_jax.runtime.forward import Forward
from vit_jax.runtime.placement import Placement
from vit_jax.tasks.task import Metrics, Predict, Task
from vit_jax.translation.decoding import beam_search
from vit_jax.translation.parallel_text import EncodedPairs
from vit_jax.translation.tokenizer import Tokenizer, padded
from vit_jax.translation.transformer import Transformer


def shifted(targets: jax.Array) -> jax.Array:
    """The decoder's input: <sos>, then each token that it should already have written."""
    return jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=SOS)


def token_losses(logits: jax.Array, targets: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """Cross-entropy with a target that spreads `smoothing` evenly over the vocabulary."""
    logits = logits.astype(jnp.float32)
    right = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - (1 - smoothing) * right - smoothing * logits.mean(-1)


class Translation(Task):
    """The labels are sentences, as lists of tokens. The outputs are logits for each token."""

    main_score = "bleu"
    maximize = True
    labels = "sentences"
    slow_to_score = True
    label_smoothing: float = 0.0

    def study(self, labels: list[Any]) -> None:
        self.names = []  # The tokenizer names the outputs.

    def targets(self, labels: list[Any], length: int = 0) -> np.ndarray:
        return padded(labels, length or max(map(len, labels)))

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        length = max(example["length"] for example in examples)
        sources = [example["source"] for example in examples]
        labels = [example["label"] for example in examples]
        return {"source": padded(sources, length), "targets": self.targets(labels, length)}

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        return model(batch["source"], shifted(batch["targets"]), train=True)

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        """Returns the loss and the accuracy of each token."""
        right = jnp.take_along_axis(outputs, targets[..., None], axis=-1)[..., 0] == outputs.max(-1)
        losses = token_losses(outputs, targets, self.label_smoothing)
        return {"loss": losses, "accuracy": right.astype(jnp.float32)}

    def metrics(self, outputs: Any, batch: dict[str, Any]) -> Metrics:
        """The mean is over tokens, so a long sentence counts for more and padding for nothing."""
        mask = (batch["targets"] != PAD) & batch["example_mask"][:, None]
        values = self.loss(outputs, batch["targets"])
        return {name: Average.from_model_output(x, mask) for name, x in values.items()}

    def score_split(self, outputs: Iterable[Any], split: EncodedPairs) -> dict[str, Any]:
        """`outputs` are `TextRunner.predict`'s. The loss and the accuracy are for each token."""
        translations, totals = zip(*outputs, strict=True)
        loss, accuracy = np.sum(totals, axis=0, dtype=float) / sum(map(len, split.targets))
        given = {"loss": float(loss), "accuracy": float(accuracy), "examples": len(split)}
        return text_scores(list(translations), split.text.targets) | given

    def evaluate(self, predict: Predict, splits: dict[str, Any]) -> dict[str, float]:
        scores = super().evaluate(predict, splits)
        return {name: value for name, value in scores.items() if not name.endswith("_signature")}


def text_scores(outputs: list[str], references: list[str]) -> dict[str, Any]:
    import sacrebleu

    options: dict[str, Any] = {"tokenize": _words_by(references), "force": True}
    cased = sacrebleu.BLEU(lowercase=False, **options)
    lower = sacrebleu.BLEU(lowercase=True, **options)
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


# Searching and scoring over many sentences, for training and for a stored model alike.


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
                "sos": SOS,
                "eos": EOS,
                "unknown": UNKNOWN,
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

        self._searcher = searcher
        self._totals = Forward(totals, placement)

    def search(
        self, variables: Any, sources: list[list[int]], beam: int, *, use_cache: bool = True
    ) -> list[list[int]]:
        outputs: list[list[int]] = [[] for _ in sources]
        for rows, array in _by_length(sources):
            found = self._searcher(beam, use_cache)(variables, array.__getitem__, len(rows))
            for row, tokens in zip(rows, found, strict=True):
                outputs[row] = tokens[tokens != PAD].tolist()
        return outputs

    def predict(
        self, variables: Any, pairs: EncodedPairs, beam: int = DEFAULT_BEAM
    ) -> Iterable[tuple[str, np.ndarray]]:
        """Returns each pair's translation, with its target's summed token loss and accuracy."""
        sides = [padded(side, max(map(len, side))) for side in (pairs.sources, pairs.targets)]
        totals = self._totals(variables, lambda rows: (sides[0][rows], sides[1][rows]), len(pairs))
        translations = map(self.tokenizer.decode, self.search(variables, pairs.sources, beam))
        return zip(translations, totals, strict=True)


def _by_length(sentences: list[list[int]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields rows and their tokens, padded to 16, 32, 64, ..., so few shapes are compiled."""
    order = np.argsort([len(tokens) for tokens in sentences], kind="stable")
    lengths = np.array([max(16, 1 << (len(sentences[row]) - 1).bit_length()) for row in order])
    for length in np.unique(lengths):
        rows = order[lengths == length]
        yield rows, padded([sentences[row] for row in rows], length)
