"""The builder of a translation run: parallel text, its tokenizer, and the Transformer."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from vit_jax.config import typed
from vit_jax.data.loader import Loader, Sampler
from vit_jax.data.sources import FROM_PYTHON
from vit_jax.datasets import stored_splits
from vit_jax.messages import InputError
from vit_jax.models.conventions import STORED
from vit_jax.runtime.placement import Placement
from vit_jax.tasks.task import Task
from vit_jax.training.dataset import Dataset
from vit_jax.training.experiment import Experiment, Inputs, Model, Predictor
from vit_jax.training.state import Variables
from vit_jax.training.stored_data import stored_data
from vit_jax.translation.parallel_text import encode_pairs
from vit_jax.translation.splitting import TextOptions, restore, split_sentences, without_repeats
from vit_jax.translation.task import CPU_MICRO_BATCH, TextRunner
from vit_jax.translation.tokenizer import Tokenizer
from vit_jax.translation.transformer import Transformer
from vit_jax.workdir.splits import write_seen


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextData(Dataset):
    """Each split is `EncodedPairs`, and the preprocessing is the `Tokenizer`."""

    options: TextOptions

    def write_records(self, workdir: Path) -> None:
        text = {name: pairs.text for name, pairs in self.splits.items()}
        stored_splits.listing(self.options, text, self.left_out).write(workdir)
        write_seen(workdir, self.splits["train"].hashes)


class TextModel(Model):
    def predictor(self, experiment: Experiment, placement: Placement) -> Predictor:
        module: Any = self.module
        length_penalty = experiment.config.decode.length_penalty
        runner = TextRunner(module, experiment.data.preprocessing, placement, length_penalty)
        return lambda variables, split, title: runner.predict(variables, split)


def build(config: ConfigDict, task: Task, inputs: Inputs) -> Experiment:
    if config.data.source == FROM_PYTHON:
        raise InputError("For translation, data= is the path of a folder of parallel text.")
    data = _load_text(config, task, inputs.workdir)
    module = Transformer(data.preprocessing.vocab_size, **config.model.to_dict())

    def init(key: jax.Array, _: None) -> Variables:
        tokens = jnp.ones((1, 2), jnp.int32)
        return dict(module.init(key, tokens, tokens, train=False, mutable=STORED))

    train = data.splits["train"]
    # Sentences of one length go together, so that they need little padding.
    sampler = Sampler(train.padded_lengths, config.train.batch_size, config.seed, group=True)
    return Experiment(
        config=config,
        permissions=inputs.permissions,
        task=task,
        objective=task,
        data=data,
        model=TextModel(module=module, init=init, cpu_micro_batch=CPU_MICRO_BATCH),
        loader=Loader(train, task.collate, sampler),
    )


def _load_text(config: ConfigDict, task: Task, workdir: Path | None) -> TextData:
    keys = config.data
    options = typed(TextOptions, keys)
    stored = stored_data(config, workdir, lambda run: stored_splits.read(workdir, run, options))
    text = stored and restore(stored.splits, options)
    if stored and text:
        left_out = stored.splits.left_out
        tokenizer = Tokenizer(**stored.preprocessing)
    else:
        stored = None
        text = split_sentences(options)
        text, left_out = (text, {}) if options.score_seen else without_repeats(text)
        both_sides = text["train"].sources + text["train"].targets
        tokenizer = Tokenizer.learn(both_sides, keys.vocab_size, keys.max_length)
    task.study(text["train"].targets)

    splits = {
        name: encode_pairs(pairs, tokenizer, skip_too_long=keys.skip_too_long)
        for name, pairs in text.items()
    }
    fingerprints = {f"{name} data": pairs.fingerprint() for name, pairs in splits.items()}
    sizes = ", ".join(f"{len(pairs):,} {name}" for name, pairs in splits.items())
    return TextData(
        splits=splits,
        preprocessing=tokenizer,
        fingerprints=stored.fingerprints if stored else fingerprints,
        description=f"{sizes} sentence pairs, {tokenizer.vocab_size:,} pieces",
        left_out=left_out,
        unit="sentences",
        options=options,
    )
