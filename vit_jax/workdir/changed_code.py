"""Detects code that no longer computes what a checkpoint was trained with.

Each checkpoint stores reference outputs: the model's outputs on one fixed input. A hash of the
source would refuse every upgrade and every edited comment. So the hashes only say when to compute
the outputs again, and the outputs decide.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax import own_code
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.runtime import jaxprs
from vit_jax.tasks import Task
from vit_jax.workdir import modules
from vit_jax.workdir.code import Code
from vit_jax.workdir.metadata import Metadata, Weights

MAX_KEPT = 256  # The most numbers that are stored of each kind of output.


class ReferenceOutputs:
    """Computes and checks a model's reference outputs.

    `trains_with` are the user's functions that matter only in training, such as an optimiser.
    """

    def __init__(
        self, module: nn.Module, metadata: Metadata, task: Task | None, *trains_with: Any
    ) -> None:
        self.module = module
        self.metadata = metadata
        self.task = None if metadata.reads_text else task
        model_files = own_code.files_behind(modules.classes_in(module))
        training_files = own_code.files_behind([type(task), *trains_with])
        self.code = Code(model_files | training_files)
        self._training_hashes = {
            name: own_code.meaning_of(source) for name, source in training_files.items()
        }

    @functools.cached_property
    def inputs(self) -> tuple[np.ndarray, ...]:
        """The fixed input: two images, or two pairs of sentences."""
        if self.metadata.reads_text:  # Every vocabulary has at least 8 tokens, and 0 is padding.
            sources = np.array([[4, 5, 6, 7, 3], [6, 4, 3, 0, 0]])
            targets = np.array([[2, 7, 5], [2, 4, 6]])
            return sources, targets
        preprocessing = Preprocessing.from_json(self.metadata.preprocessing)
        if preprocessing.values:
            return (preprocessing.noise(2),)
        rows, columns = preprocessing.size
        noise = np.random.RandomState(0).randint(256, size=(rows, columns, 3))
        ramps = np.tensordot(np.indices((rows, columns)), [[3, 0, 5], [1, 7, 2]], (0, 0))
        return (np.array([noise, ramps * 32 // max(rows, columns)], np.uint8),)

    @functools.cached_property
    def training_code(self) -> Code:
        """The code that trains. A `module=` may have no file, so its operations are hashed too."""
        if not self.module_was_given:
            return self.code
        from vit_jax.workdir.own_checks import fingerprint_of_first_step

        return Code(self.code.own, fingerprint_of_first_step(self.module, self.inputs[0]))

    def of(self, weights: Weights) -> dict[str, Any]:
        """Returns the record to store beside these weights: the outputs, and the files' hashes."""
        with own_code.blamed():
            outputs = self._compiled(unflatten_dict(weights, sep="/"), *self.inputs)
        return {
            "outputs": {name: np.nan_to_num(np.float32(x)).tolist() for name, x in outputs.items()},
            "files": self.code.files,
            "meanings": self._training_hashes,
            "operations": {jax.__version__: jaxprs.fingerprint(self.traced(weights))[:16]},
        }

    def traced(self, weights: Weights) -> Any:
        """Returns the operations that compute the outputs, as a jaxpr."""
        return self._compiled.trace(unflatten_dict(weights, sep="/"), *self.inputs).jaxpr

    @property
    def module_was_given(self) -> bool:
        return self.metadata.model["module"] == modules.CUSTOM

    @functools.cached_property
    def _compiled(self) -> Any:
        return jax.jit(self._outputs)

    def _outputs(self, variables: Any, *inputs: Any) -> dict[str, jax.Array]:
        """Runs the model, and returns an evenly spaced sample of each kind of output."""
        if self.task:
            inputs = (Preprocessing.from_json(self.metadata.preprocessing).normalize(*inputs),)
        with jax.default_matmul_precision("highest"):
            outputs, sown = self.module.apply(
                variables, *inputs, train=False, mutable=["outputs", "losses"]
            )
            found = {"outputs": outputs, "features": sown.get("outputs", {}).get("features")}
            if losses := jax.tree.leaves(sown.get("losses")):
                found["training: losses"] = sum(map(jnp.sum, losses))
            if self.code.own:
                in_training, _ = self.module.apply(
                    variables, *inputs, train=True, rngs=jax.random.key(0), mutable=True
                )
                # Random draws may differ between versions of JAX, so the name has the version.
                found[f"training: outputs in JAX {jax.__version__}"] = in_training
            if self.task:
                found["finished"] = self.task.finish(outputs)
        samples = {}
        for name, tree in found.items():
            if arrays := jax.tree.leaves(tree):
                stride = math.ceil(arrays[0].size / MAX_KEPT)
                samples[name] = arrays[0].ravel()[::stride]
        return samples
