"""Translation: predict each target token from the source and the true tokens before it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average
from ml_collections import ConfigDict

from vit_jax.config.defaults import flatten
from vit_jax.data.batches import Sampler
from vit_jax.data.parallel_text import encode_pairs, experiment_pairs
from vit_jax.data.special_tokens import PAD
from vit_jax.data.tokenizer import Tokenizer, padded
from vit_jax.inference import text_runner
from vit_jax.models import Transformer, specs
from vit_jax.runtime.placement import Placement
from vit_jax.tasks.task import Batch, Metrics, Task, Variables, in_precision
from vit_jax.workdir.metadata import Metadata

# Each length that a batch is padded to costs one compilation, and saves padding.
LENGTH_QUANTILES = (0.3, 0.6, 0.85, 0.97, 1.0)


class Translation(Task):
    unit = "sentences"
    cpu_micro_batch = text_runner.CPU_MICRO_BATCH

    def __init__(self, config: ConfigDict) -> None:
        self.config, data = config, config.data
        text = experiment_pairs(data)
        both_sides = text["train"].sources + text["train"].targets
        self.tokenizer = Tokenizer.learn(both_sides, data.vocab_size, data.max_length)
        self.splits = {
            name: encode_pairs(pairs, self.tokenizer, skip_too_long=data.skip_too_long)
            for name, pairs in text.items()
        }
        self.module = Transformer(self.tokenizer.vocab_size, **config.model.to_dict())

        train = self.splits["train"]
        lengths = np.maximum(list(map(len, train.sources)), list(map(len, train.targets)))
        shapes = np.unique(-(-np.quantile(lengths, LENGTH_QUANTILES, method="higher") // 4) * 4)
        self.padded_lengths = shapes[np.searchsorted(shapes, lengths)]
        self.sampler = Sampler(
            self.padded_lengths, config.train.batch_size, config.seed, group=True
        )
        self.steps_per_epoch = self.sampler.steps_per_epoch
        self.largest_batch = self.sampler.largest_batch

        sizes = ", ".join(f"{len(pairs.text):,} {name}" for name, pairs in self.splits.items())
        self.description = f"{sizes} sentence pairs, {self.tokenizer.vocab_size:,} pieces"
        self.metadata = Metadata(
            task="translation",
            model=specs.to_spec(self.module),
            preprocessing=dataclasses.asdict(self.tokenizer),
            class_names=[],
            config=flatten(config),
            inputs={f"{name} data": pairs.fingerprint() for name, pairs in self.splits.items()},
        )

    def init(self, key: jax.Array, inputs: Any) -> Variables:
        tokens = jnp.ones((1, 2), jnp.int32)
        return dict(self.module.init(key, tokens, tokens, train=False))

    def prepare(self, placement: Placement) -> None:
        penalty = self.config.decode.length_penalty
        self._runner = text_runner.TextRunner(self.module, self.tokenizer, placement, penalty)

    def rows(self, step: int) -> np.ndarray:
        return self.sampler.rows(step)

    def read(self, rows: np.ndarray, step: int) -> Batch:
        length = self.padded_lengths[self.rows(step)].max()  # Over every host's rows.
        train = self.splits["train"]
        sides = {"source": train.sources, "target": train.targets}
        return {name: padded([side[row] for row in rows], length) for name, side in sides.items()}

    def loss(
        self, variables: Variables, inputs: Any, batch: Batch, key: jax.Array
    ) -> tuple[Metrics, Variables]:
        """The mean is over tokens, so a long sentence counts for more and padding for nothing."""
        target = batch["target"]
        logits: Any = self.module.apply(
            in_precision(variables, self.config.train.precision),
            batch["source"],
            text_runner.shifted(target),
            train=True,
            rngs={"dropout": key},
        )
        right = jnp.take_along_axis(logits, target[..., None], axis=-1)[..., 0] == logits.max(-1)
        values = {
            "loss": text_runner.token_losses(logits, target, self.config.train.label_smoothing),
            "accuracy": right.astype(jnp.float32),
        }
        real = (target != PAD) & batch["real"][:, None]
        return {name: Average.from_model_output(x, real) for name, x in values.items()}, {}

    def evaluate(self, variables: Variables, *, last: bool) -> dict[str, float]:
        """A search takes long, so the test split waits for the end."""
        scores: dict[str, float] = {}
        for name in ("val", "test") if last else ("val",):
            if name in self.splits:
                split = self._runner.score(variables, self.splits[name], text_runner.DEFAULT_BEAM)
                scores |= {f"{name}_{key}": x for key, x in split.items() if key != "signature"}
        return scores
