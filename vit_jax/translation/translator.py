"""A translation model with its weights and tokenizer."""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np

from vit_jax.config import typed
from vit_jax.data.special_tokens import EOS
from vit_jax.datasets import stored_splits
from vit_jax.datasets.seen import Seen
from vit_jax.inference.image_runner import inference_runtime
from vit_jax.inference.weights import HasWeights, are_same
from vit_jax.messages import InputError, listed, say
from vit_jax.runtime.placement import Placement
from vit_jax.translation import parallel_text
from vit_jax.translation.splitting import TextOptions, restore, split_sentences
from vit_jax.translation.task import CPU_MICRO_BATCH, DEFAULT_BEAM, TextRunner, Translation
from vit_jax.translation.tokenizer import Tokenizer
from vit_jax.translation.transformer import Transformer
from vit_jax.workdir.metadata import Metadata, Weights
from vit_jax.workdir.rebuilding import stored_module
from vit_jax.workdir.same_run import require_same_data

MAX_BEAM = 100


class Translator(HasWeights):
    """A translation model, as `vit_jax.load` returns it."""

    def __init__(
        self, weights: Weights, metadata: Metadata, folder: Path, batch_size: int = 0
    ) -> None:
        self.weights = weights
        self.metadata = metadata  # The content of `metadata.json`, as attributes.
        self.folder = folder
        self.module = cast(Transformer, stored_module(metadata, (), folder))  # The Flax module.
        self.tokenizer = Tokenizer(**metadata.preprocessing)  # Turns text into tokens and back.
        self.task = Translation()
        config = metadata.as_config()
        size = sum(array.nbytes for array in weights.values())
        placement = Placement.choose(inference_runtime(config, batch_size), CPU_MICRO_BATCH, size)
        penalty = config.decode.length_penalty
        self._runner = TextRunner(self.module, self.tokenizer, placement, penalty)
        self._placement = placement
        self._placed_weights: Weights = {}

    @functools.cached_property
    def seen(self) -> Seen:
        return Seen.of_model(self.folder, self.metadata, self.task)

    @property
    def _placed(self) -> Any:
        """The variables on the devices. They are put there again after an edit."""
        if not are_same(self._placed_weights, self.weights):
            for array in self.weights.values():
                if isinstance(array, np.ndarray):
                    array.flags.writeable = False  # The devices would not see an edit in place.
            self._on_devices = self._placement.put_weights(self.variables)
            self._placed_weights = dict(self.weights)
        return self._on_devices

    def translate(self, text: str | Iterable[str], beam: int = DEFAULT_BEAM) -> str | list[str]:
        """Translates one sentence, or a list of several. An empty sentence stays empty."""
        encoded = [self.tokenizer.encode(s) for s in ([text] if isinstance(text, str) else text)]
        if refused := [f"sentence {n}" for n, tokens in enumerate(encoded, 1) if tokens is None]:
            raise InputError(f"{too_long(self)}:{listed(refused)}")
        outputs = [self.tokenizer.decode(tokens) for tokens in self.search(encoded, beam)]
        return outputs[0] if isinstance(text, str) else outputs

    def search(
        self, encoded: list[list[int] | None], beam: int, *, use_cache: bool = True
    ) -> list[list[int]]:
        """Runs beam search on lists of tokens, and returns the tokens of each translation.

        None and an empty sentence give no tokens.
        """
        _check_beam(beam)
        nonempty = {row: tokens for row, tokens in enumerate(encoded) if tokens and tokens != [EOS]}
        found = self._runner.search(
            self._placed, list(nonempty.values()), beam, use_cache=use_cache
        )
        outputs = dict(zip(nonempty, found, strict=True))
        return [outputs.get(row, []) for row in range(len(encoded))]

    def evaluate(
        self,
        source: str | Path | None = None,
        split: str | None = None,
        *,
        beam: int = DEFAULT_BEAM,
        same_subjects: str = "",
    ) -> dict[str, Any]:
        """Scores a split of a folder, and returns what `evaluate --json` prints.

        By default, the split is the test or val split that training scored.
        """
        _check_beam(beam)
        keys = self.metadata.as_config().data
        data = typed(TextOptions, keys)
        needs_check = False  # Whether the run's data was split anew, and so may have changed.
        if source:
            found = parallel_text.open_parallel(str(source), data.languages)
        else:
            stored = stored_splits.read(self.folder, self.metadata, data)
            found = {}
            if stored and split in (None, *stored.ids):
                found = restore(stored, data) or {}
        if not (source or found):
            data = dataclasses.replace(data, score_test=data.score_test or split == "test")
            found = split_sentences(data)
            needs_check = True
        name = split or next((name for name in ("test", "val") if name in found), "train")
        if not found.get(name):
            raise InputError(f"There is no split {name!r}. Choose from {', '.join(found)}.")
        skip = keys.skip_too_long
        pairs = parallel_text.encode_pairs(found[name], self.tokenizer, skip_too_long=skip)
        if needs_check:
            require_same_data(self.metadata, name, pairs.fingerprint())
        if source and split != "train":
            self.seen.whole.require_no_gaps(same_subjects)
        seen = np.isin(pairs.hashes, self.seen.all)
        about: dict[str, Any] = {"split": name, "seen_examples": 0}
        if split == "train" or (keys.score_seen and not source):
            about["trained_on"] = bool(seen.any())
        elif seen.all():
            raise InputError(
                "The model was trained on all of these sentences. Name other sentences, or score "
                "them anyway with --split=train."
            )
        elif seen.any():
            say(f"Leaving out {seen.sum():,} sentence(s) that the model was trained on.")
            pairs = pairs.take(np.flatnonzero(~seen))
            about["seen_examples"] = int(seen.sum())
        outputs = self._runner.predict(self._placed, pairs, beam)
        return about | self.task.score_split(outputs, pairs)


def _check_beam(beam: int) -> None:
    if not 1 <= beam <= MAX_BEAM:
        raise InputError(f"beam={beam} is not valid. It must be from 1 to {MAX_BEAM}.")


def too_long(model: Translator) -> str:
    return f"Past this model's limit of {model.tokenizer.max_length} tokens; split it up"
