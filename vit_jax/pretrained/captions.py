"""Sentences as the tokens that CLIP's and SigLIP's text towers were trained on."""

import string
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.messages import InputError, cause_of

FILES = ("spiece.model", "tokenizer.json")


def encode(
    folder: Path, sentences: list[str], length: int, is_clip: bool, origin: str
) -> tuple[np.ndarray, np.ndarray]:
    """Padded tokens, and the place of the one that stands for each sentence."""
    try:
        rows, padding = _pieces(folder, sentences, is_clip)
    except Exception as error:  # The libraries raise plain Exception and RuntimeError.
        raise InputError(
            f"To read text, {origin} needs an intact {' or '.join(FILES)}: {cause_of(error)}"
        ) from error
    tokens = np.full((len(rows), length), padding, np.int32)
    for place, (sentence, row) in enumerate(zip(sentences, rows, strict=True)):
        if len(row) > length:
            raise InputError(
                f"{sentence[:60]!r} has {len(row)} word pieces, and {origin} reads up to {length}. "
                "Shorten it."
            )
        tokens[place, : len(row)] = row
    # CLIP reads the sentence's end mark. SigLIP reads the last place, even if that is padding.
    return tokens, np.array([len(row) - 1 if is_clip else length - 1 for row in rows], np.int32)


def _pieces(folder: Path, sentences: list[str], is_clip: bool) -> tuple[list[list[int]], int]:
    if (folder / "spiece.model").is_file():  # The first SigLIP saw no capitals and no punctuation.
        import sentencepiece

        pieces = sentencepiece.SentencePieceProcessor(model_proto=(folder / FILES[0]).read_bytes())
        # Its makers read an underscore as a space. The transformers library joins the words.
        table = str.maketrans("_", " ", string.punctuation.replace("_", ""))
        bare = (sentence.lower().translate(table) for sentence in sentences)
        end = pieces.eos_id()
        return [[*pieces.encode(" ".join(text.split())), end] for text in bare], end
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # What a user types is text, whatever it looks like.
    return [tokenizer.encode(x if is_clip else x.lower()).ids for x in sentences], 0
