"""Text to tokens and back: byte-pair pieces, learned by SentencePiece from the training split."""

import base64
import dataclasses
import functools
import io
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import sentencepiece

from vit_jax.data.special_tokens import EOS, PAD, SOS, UNKNOWN
from vit_jax.messages import InputError

MAX_LINE_CHARACTERS = 2**16  # Far past any `max_length`. Nothing looks inside a longer line.
_MAX_PIECE_CHARACTERS = 16


def tidy(line: str) -> str:
    """Returns the sentence with single spaces between its words, and none around them."""
    return line if len(line) > MAX_LINE_CHARACTERS else " ".join(line.split())


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A SentencePiece tokenizer, whose vocabulary both languages share."""

    model: str  # SentencePiece's model file in base 64, so that it is part of `metadata.json`.
    max_length: int  # Tokens in a sentence, with its <eos>.

    @classmethod
    def learn(cls, sentences: Iterable[str], vocab_size: int, max_length: int) -> Self:
        """Learns a vocabulary of `vocab_size`, or a smaller one if the text has fewer pieces."""
        file = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=file,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                # The library's default rewrites m² as m2, which no model could then write.
                normalization_rule_name="identity",
                max_sentencepiece_length=_MAX_PIECE_CHARACTERS,
                pad_id=PAD,
                unk_id=UNKNOWN,
                bos_id=SOS,
                eos_id=EOS,
                bos_piece="<sos>",
                eos_piece="<eos>",
                minloglevel=2,
            )
        except RuntimeError as error:
            raise InputError(
                f"Could not learn a tokenizer of data.vocab_size={vocab_size}. The training split "
                "must have text, and the vocabulary must have room for each character: "
                f"{str(error).rpartition('] ')[2]}"
            ) from error
        return cls(base64.b64encode(file.getvalue()).decode(), max_length)

    @functools.cached_property
    def _processor(self) -> sentencepiece.SentencePieceProcessor:
        return sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(self.model))

    @property
    def vocab_size(self) -> int:
        return self._processor.vocab_size()

    def encode(self, sentence: str) -> list[int] | None:
        """Returns the tokens and `<eos>`, or None if too many. An unseen character is `<unk>`."""
        sentence = tidy(sentence)
        if len(sentence) > self.max_length * _MAX_PIECE_CHARACTERS:
            return None
        text = unicodedata.normalize("NFC", sentence).encode(errors="replace")
        tokens = self._processor.encode(text, add_eos=True)
        return tokens if len(tokens) <= self.max_length else None

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the sentence that these tokens spell."""
        return self._processor.decode([int(token) for token in tokens])

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return [self._processor.id_to_piece(int(token)) for token in tokens]


def padded(sentences: Sequence[Sequence[int]], length: int) -> np.ndarray:
    """Returns [sentences, length], with <pad> after each sentence's tokens."""
    array = np.full((len(sentences), length), PAD, np.int32)
    for row, tokens in zip(array, sentences, strict=True):
        row[: len(tokens)] = tokens
    return array
