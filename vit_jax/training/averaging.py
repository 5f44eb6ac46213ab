"""The weights to evaluate, where those are not the ones that the optimiser has just produced."""

import jax.numpy as jnp
import optax

from vit_jax.training.state import Flat, TrainState, states_with_own_weights


def next_average(state: TrainState, decay: float) -> Flat:
    """Moves the exponential moving average towards the weights of the step that was just taken."""
    # The decay starts low, or a short run's average would be mostly the random first weights.
    decay_now = jnp.minimum(decay, state.step / (9 + state.step))
    latest = _eval_params(state.opt_state, state.params) | state.batch_stats
    return optax.incremental_update(latest, state.ema, 1 - decay_now)  # type: ignore[return-value]


def _eval_params(opt_state: optax.OptState, params: Flat) -> Flat:
    """Returns the weights that the optimiser wants evaluated. For most, they are `params`."""
    for state in states_with_own_weights(opt_state):
        if isinstance(state, optax.contrib.ScheduleFreeState):
            z = {name: x for name, x in state.z.items() if not isinstance(x, optax.MaskedNode)}
            trained = {name: params[name] for name in z}
            params = params | optax.contrib.schedule_free_eval_params(state._replace(z=z), trained)
        elif isinstance(state, optax.contrib.SAMState):
            # Every other step of SAM leaves the weights perturbed. Its cache has the true ones.
            params = optax.tree.where(state.steps_since_sync == 0, params, state.cache)
        else:
            params = state.eval_params(params)
    return params
