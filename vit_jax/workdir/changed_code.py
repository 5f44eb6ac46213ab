"""Detects code that no longer computes what a checkpoint was trained with.

Each checkpoint stores reference outputs: the model's outputs on one fixed input. A hash of the
source would refuse every upgrade and every edited comment. So the hashes only say when to compute
the outputs again, and the outputs decide.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax import own_code
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, listed, say
from vit_jax.models.backbone import STORED
from vit_jax.runtime import jaxprs
from vit_jax.tasks import Task
from vit_jax.workdir import modules
from vit_jax.workdir.code import Code
from vit_jax.workdir.metadata import Metadata, Weights
from vit_jax.workdir.module_checks import weight_differences
from vit_jax.workdir.modules import classes_in

TOLERANCE = 1e-4  # Of the largest output, or of 1. Other processors round about 1e-5 apart.
ROUNDING_STEPS = 8  # In 16 bits, compilers differ by several, since they round at other points.
MAX_KEPT = 256  # Of each kind of output.


class ReferenceOutputs:
    """Computes and checks a model's reference outputs.

    `trains_with` are the user's functions that matter only in training, such as an optimiser.
    """

    def __init__(
        self, module: nn.Module, metadata: Metadata, task: Task | None, *trains_with: Any
    ) -> None:
        self.module, self.metadata = module, metadata
        self.task = None if metadata.reads_text else task
        training = own_code.files_behind([type(task), *trains_with])
        self.code = Code(own_code.files_behind(classes_in(module)) | training)
        self._meanings = {name: own_code.meaning_of(source) for name, source in training.items()}

    @functools.cached_property
    def inputs(self) -> tuple[np.ndarray, ...]:
        if self.metadata.reads_text:  # Every vocabulary has 8 tokens, and 0 is padding.
            return np.array([[4, 5, 6, 7, 3], [6, 4, 3, 0, 0]]), np.array([[2, 7, 5], [2, 4, 6]])
        if (fit := Preprocessing.from_json(self.metadata.preprocessing)).values:
            return (fit.noise(2),)
        rows, columns = fit.size
        noise = np.random.RandomState(0).randint(256, size=(rows, columns, 3))
        ramps = np.tensordot(np.indices((rows, columns)), [[3, 0, 5], [1, 7, 2]], (0, 0))
        return (np.array([noise, ramps * 32 // max(rows, columns)], np.uint8),)

    @functools.cached_property
    def training_code(self) -> Code:
        """The code that trains. A `module=` may have no file, so its operations are hashed too."""
        if self.metadata.model["module"] != modules.CUSTOM:
            return self.code

        def first_step(key: jax.Array, images: jax.Array) -> Any:
            variables = self.module.init(key, images, train=False, mutable=STORED)

            def total(params: Any) -> Any:
                own = {**variables, "params": params}
                found = self.module.apply(own, images, train=True, rngs=key, mutable=True)
                return sum(x.sum().astype("float32") for x in jax.tree.leaves(found))

            scored = self.module.apply(variables, images, train=False)
            return scored, jax.grad(total)(variables["params"])

        traced = jax.make_jaxpr(first_step)(jax.random.key(0), np.float32(self.inputs[0]))
        return Code(self.code.own, jaxprs.fingerprint(traced)[:16])

    @functools.cached_property
    def _outputs(self) -> Any:
        def outputs(variables: Any, *inputs: Any) -> dict[str, Any]:
            if self.task:
                inputs = (Preprocessing.from_json(self.metadata.preprocessing).normalize(*inputs),)
            with jax.default_matmul_precision("highest"):
                raw, sown = self.module.apply(
                    variables, *inputs, train=False, mutable=["outputs", "losses"]
                )
                found = {"outputs": raw, "features": sown.get("outputs", {}).get("features")}
                found["training: losses"] = (
                    [sum(map(jnp.sum, leaves))]
                    if (leaves := jax.tree.leaves(sown.get("losses")))
                    else None
                )
                if self.code.own:  # Random draws may differ between versions of JAX.
                    options: Any = {"train": True, "rngs": jax.random.key(0), "mutable": True}
                    drawn, _ = self.module.apply(variables, *inputs, **options)
                    found[f"training: outputs in JAX {jax.__version__}"] = drawn
                found["finished"] = self.task.finish(raw) if self.task else None
            arrays = {name: jax.tree.leaves(tree) for name, tree in found.items()}
            return {
                name: x[0].ravel()[:: -(-x[0].size // MAX_KEPT)] for name, x in arrays.items() if x
            }

        return jax.jit(outputs)

    def of(self, weights: Weights) -> dict[str, Any]:
        """Gives the record to store beside these weights: the outputs, and the files' hashes."""
        with own_code.blamed():
            outputs = self._outputs(unflatten_dict(weights, sep="/"), *self.inputs)
        numbers = {name: np.nan_to_num(np.float32(x)).tolist() for name, x in outputs.items()}
        record = {"outputs": numbers, "files": self.code.files, "meanings": self._meanings}
        return record | {"operations": {jax.__version__: self._operations(weights)[0]}}

    def _operations(self, weights: Weights) -> tuple[str, float]:
        """Gives a fingerprint of the traced operations, and their coarsest rounding step."""
        traced = self._outputs.trace(unflatten_dict(weights, sep="/"), *self.inputs).jaxpr
        return jaxprs.fingerprint(traced)[:16], jaxprs.coarsest_epsilon(traced)

    def _tolerance(self, stored: dict[str, Any], weights: Weights) -> float:
        """Gives how far the outputs may move by rounding alone, which is more in 16-bit layers."""
        before = stored.get("operations", {}).get(jax.__version__)
        now, epsilon = self._operations(weights)
        if before is None:
            return max(TOLERANCE, ROUNDING_STEPS * epsilon)
        return np.inf if before == now and epsilon > TOLERANCE else TOLERANCE

    def require(
        self,
        stored: dict[str, Any],
        weights: Weights,
        where: object,
        *,
        allow_changed_code: bool = False,
        resuming: bool = False,
    ) -> bool:
        """Says whether the outputs are still those in `stored`, and by default refuses if not."""
        changed = self.code.changed_since(stored["files"]) if stored else []
        if (
            stored
            and not changed
            and not self.code.own
            and self.metadata.model["module"] != "custom"
        ):
            return True
        files = f" What changed:{listed(changed)}\n" if changed else " "
        if wrong := weight_differences(self.module, self.metadata, weights):
            raise InputError(
                f"The weights of {where} do not fit the model as it reads now:{listed(wrong)}\n"
                f"{files.lstrip()}Undo the change, or train anew in another workdir. "
                "--allow-changed-code cannot help here."
            )
        if not stored:
            return True
        problem = self._problem(stored, weights, resuming)
        if problem and not allow_changed_code:
            raise InputError(
                f"The code has changed since {where} was saved, and {problem}.{files}Undo that, "
                "train anew in another workdir, or go on with the new code: --allow-changed-code "
                "(from Python, allow_changed_code=True)."
            )
        if problem:
            say(f"Warning: going on with changed code: {problem}.")
        elif changed and resuming:
            files = ", ".join(changed[:5]) + (" and more" if len(changed) > 5 else "")
            say(
                f"Note: {files} changed since "
                "this run was saved, and the model's outputs did not. To see what a change to "
                "training does, choose another --workdir."
            )
        return not problem

    def _problem(self, stored: dict[str, Any], weights: Weights, resuming: bool) -> str | None:
        now, tolerance = self.of(weights)["outputs"], self._tolerance(stored, weights)
        for name in now.keys() & stored["outputs"].keys():
            if name.startswith("training") and not resuming:
                continue
            old, new = np.array(stored["outputs"][name]), np.array(now[name])
            gap = np.abs(old - new).max() if old.shape == new.shape else np.inf
            if gap > tolerance * max(1, np.abs(old).max()):
                return f"the model's outputs on a fixed input have moved by up to {gap:.2g}"
        # No output shows a change to a loss or an optimiser, and only the user changes these files.
        if resuming and set(stored["meanings"].values()) - set(self._meanings.values()):
            return (
                "your task, optimiser, schedule or augmentation has changed in more than comments"
            )
        return None
