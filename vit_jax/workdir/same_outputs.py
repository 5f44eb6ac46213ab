"""Compares stored reference outputs with today's, once the code may have changed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.messages import InputError, listed, say
from vit_jax.runtime import jaxprs
from vit_jax.workdir.changed_code import ReferenceOutputs
from vit_jax.workdir.metadata import Weights
from vit_jax.workdir.rebuilding import weight_differences

# A fraction of the largest output, or of 1. Different processors round about 1e-5 apart.
TOLERANCE = 1e-4
# In 16 bits, compilers differ by several rounding steps, since they round at different points.
ROUNDING_STEPS = 8
MAX_FILES_NAMED = 5


def require_same_outputs(
    reference: ReferenceOutputs,
    stored: dict[str, Any],
    weights: Weights,
    where: object,
    *,
    allow_changed_code: bool = False,
    resuming: bool = False,
) -> bool:
    """Says whether the outputs are still those in `stored`. Raises if not, unless allowed."""
    changed = reference.code.changed_since(stored["files"]) if stored else []
    is_all_the_packages = not reference.code.own and not reference.module_was_given
    if stored and is_all_the_packages and not changed:
        return True
    what_changed = f"What changed:{listed(changed)}\n" if changed else ""
    if misfits := weight_differences(reference.module, reference.metadata, weights):
        raise InputError(
            f"The weights of {where} do not fit the model that the code builds "
            f"now:{listed(misfits)}\n{what_changed}Undo the change, or train anew in another "
            "workdir. --allow-changed-code cannot help here."
        )
    if not stored:  # The oldest formats have no reference outputs.
        return True
    difference = _difference(reference, stored, weights, resuming)
    if difference and not allow_changed_code:
        raise InputError(
            f"The code has changed since {where} was saved, and {difference}. {what_changed}Undo "
            "the change, train anew in another workdir, or go on with the new code by adding "
            "--allow-changed-code (from Python, allow_changed_code=True)."
        )
    if difference:
        say(f"Warning: going on with changed code: {difference}.")
    elif changed and resuming:
        more = " and more" if len(changed) > MAX_FILES_NAMED else ""
        say(
            f"Note: {', '.join(changed[:MAX_FILES_NAMED])}{more} changed since this run was saved, "
            "and the model's outputs did not. To see what a change to training does, choose "
            "another --workdir."
        )
    return not difference


def _difference(
    reference: ReferenceOutputs, stored: dict[str, Any], weights: Weights, resuming: bool
) -> str | None:
    """Says in words how today's code differs in effect from the stored one, if it does."""
    now = reference.of(weights)
    tolerance = _tolerance(stored, now, _coarsest_epsilon(reference.traced(weights)))
    for name in now["outputs"].keys() & stored["outputs"].keys():
        if name.startswith("training") and not resuming:
            continue
        old = np.array(stored["outputs"][name])
        new = np.array(now["outputs"][name])
        gap = np.abs(old - new).max() if old.shape == new.shape else np.inf
        if gap > tolerance * max(1, np.abs(old).max()):
            return f"the model's outputs on a fixed input have moved by up to {gap:.2g}"
    # No output shows a change to a loss or an optimiser, so the user's files are judged by hash.
    if resuming and set(stored["meanings"].values()) - set(now["meanings"].values()):
        return "your task, optimiser, schedule or augmentation has changed in more than comments"
    return None


def _tolerance(stored: dict[str, Any], now: dict[str, Any], rounding_step: float) -> float:
    """Returns how far the outputs may move by rounding alone, which is more in 16-bit layers."""
    operations_before = stored.get("operations", {}).get(jax.__version__)
    if operations_before is None:  # Another version of JAX traces other operations.
        return max(TOLERANCE, ROUNDING_STEPS * rounding_step)
    same_operations = operations_before == now["operations"][jax.__version__]
    if same_operations and rounding_step > TOLERANCE:  # Any difference can only be rounding.
        return np.inf
    return TOLERANCE


def _coarsest_epsilon(jaxpr: Any) -> float:
    """Returns the relative rounding step of the narrowest floating-point type in the trace."""
    return max((float(jnp.finfo(x.dtype).eps) for x in jaxprs.float_arrays(jaxpr)), default=0.0)
