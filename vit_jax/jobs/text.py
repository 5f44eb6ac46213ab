"""Translation: batches of sentence pairs, sorted so that they need little padding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vit_jax.data.batches import Sampler
from vit_jax.data.text.parallel_text import EncodedPairs
from vit_jax.data.text.tokenizer import Tokenizer, padded
from vit_jax.inference import text_runner
from vit_jax.inference.own_modules import STORED
from vit_jax.jobs.job import Batch, Job, JobOptions, Metrics, Variables
from vit_jax.models import Transformer
from vit_jax.models.special_tokens import PAD
from vit_jax.parallel.placement import Placement
from vit_jax.tasks import translation

# Each length that a batch is padded to costs one compilation, and saves padding.
LENGTH_QUANTILES = (0.3, 0.6, 0.85, 0.97, 1.0)


class TextJob(Job):
    module: Transformer
    unit = "sentences"
    cpu_micro_batch = text_runner.CPU_MICRO_BATCH

    def __init__(
        self,
        module: Transformer,
        tokenizer: Tokenizer,
        splits: dict[str, EncodedPairs],
        options: JobOptions,
        label_smoothing: float,
        length_penalty: float,
    ) -> None:
        self.module, self.tokenizer, self.splits, self.options = module, tokenizer, splits, options
        self.label_smoothing, self.length_penalty = label_smoothing, length_penalty
        train = self.splits["train"]
        lengths = np.maximum(list(map(len, train.sources)), list(map(len, train.targets)))
        shapes = np.unique(-(-np.quantile(lengths, LENGTH_QUANTILES, method="higher") // 4) * 4)
        self.padded_lengths = shapes[np.searchsorted(shapes, lengths)]
        self.sampler = Sampler(self.padded_lengths, options.batch_size, options.seed, group=True)

        sizes = ", ".join(f"{len(pairs.text):,} {name}" for name, pairs in self.splits.items())
        self.description = f"{sizes} sentence pairs, {self.tokenizer.vocab_size:,} pieces"

    def init(self, key: jax.Array, inputs: Any) -> Variables:
        tokens = jnp.ones((1, 2), jnp.int32)
        return dict(self.module.init(key, tokens, tokens, train=False, mutable=STORED))

    def prepare(self, placement: Placement) -> None:
        penalty = self.length_penalty
        self._runner = text_runner.TextRunner(self.module, self.tokenizer, placement, penalty)

    def read(self, rows: np.ndarray, step: int) -> Batch:
        length = self.padded_lengths[self.rows(step)].max()  # Over every host's rows.
        train = self.splits["train"]
        sides = {"source": train.sources, "target": train.targets}
        return {name: padded([side[row] for row in rows], length) for name, side in sides.items()}

    def call(self, model: Any, inputs: Any, batch: Batch) -> Any:
        return model(batch["source"], translation.shifted(batch["target"]), train=True)

    def metrics(self, outputs: Any, batch: Batch) -> Metrics:
        """The mean is over tokens, so a long sentence counts for more and padding for nothing."""
        values = translation.loss(outputs, batch["target"], self.label_smoothing)
        real = (batch["target"] != PAD) & batch["real"][:, None]
        return {name: Average.from_model_output(x, real) for name, x in values.items()}

    def training_flops(self, state: Any, steps: int) -> float:
        """With the padding, and as if no batch held sentences of two padded lengths."""
        lengths, counts = np.unique(self.padded_lengths, return_counts=True)
        batches = [dict.fromkeys(("source", "target"), np.ones((1, n), np.int32)) for n in lengths]
        each = [self.step_flops(state, batch | {"real": np.ones(1, bool)}) for batch in batches]
        return float(np.average(each, weights=counts)) * self.sampler.examples_in(steps)

    def evaluate(self, variables: Variables, *, last: bool) -> dict[str, float]:
        """A search takes long, so the test split waits for the end."""
        scores: dict[str, float] = {}
        for name in ("val", "test") if last else ("val",):
            if name in self.splits:
                split = self._runner.score(variables, self.splits[name], text_runner.DEFAULT_BEAM)
                scores |= {f"{name}_{key}": x for key, x in split.items() if key != "signature"}
        return scores
