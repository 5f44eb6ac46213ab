"""Each count is worked out by hand. A product of [m, k] and [k, n] takes 2 m k n."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vit_jax
from tests.support import flops_of, tiny_config
from vit_jax.runtime import jaxprs
from vit_jax.runtime.measured_flops import measured_flops
from vit_jax.training.build import prepare

X, W = np.ones((4, 8), "f"), np.ones((8, 8), "f")
ONE = 2 * 4 * 8 * 8


def looped(x, w):
    return jax.lax.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, s[1] @ w), (0, x))[1]


def every_other(x, w):
    def body(x, n):
        return jax.lax.cond(n % 2 == 0, lambda: x @ w, lambda: x), n

    return jax.lax.scan(body, x, jnp.arange(5))[0]


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda w: X @ w, 2),  # The input needs no gradient.
        (lambda w: X @ w @ w, 5),
        (lambda w: jax.lax.stop_gradient(X @ w) @ w, 3),
        (lambda w: jax.lax.cond(w[0, 0] > 0, lambda: X @ w @ w, lambda: X @ w), 5),
        (lambda w: jax.lax.cond(w[0, 0] < 0, lambda: X @ w @ w, lambda: X @ w), 2),
        (lambda w: jax.jit(looped)(X, jax.lax.stop_gradient(w)) @ w, 7),
        (lambda w: every_other(X, jax.lax.stop_gradient(w)) @ w, 5),
        (lambda w: jax.lax.ragged_dot(X @ w, jnp.stack([w] * 3), jnp.int32([1, 1, 2])), 5),
    ],
)
def test_a_gradient_costs_what_it_needs(function, products):
    traced = jaxprs.needed(jax.make_jaxpr(jax.value_and_grad(lambda w: function(w).sum()))(W))
    dynamic = jaxprs.depends_on_values(traced)
    count = measured_flops(traced, [W])[1] if dynamic else jaxprs.product_flops(traced)
    assert count == products * ONE


def test_the_gradients_of_a_strided_convolution_cost_a_forward_pass_each():
    def total(x, kernel):
        return jax.lax.conv(x, kernel, (2, 2), "VALID").sum()

    inputs = np.ones((1, 3, 8, 8), "f"), np.ones((5, 3, 2, 2), "f")
    traced = jax.make_jaxpr(jax.value_and_grad(total, (0, 1)))(*inputs)
    assert jaxprs.product_flops(traced) == 3 * 2 * 16 * 12 * 5


def per_image(config):
    run = prepare(config)
    steps = run.loader.sampler.steps_per_epoch
    return flops_of(run, steps, steps) / 30 / 2


PATCHES, BLOCK, HEAD = 4 * 48 * 16, 5 * 12 * 16 * 16 + 2 * 5 * 5 * 16, 16 * 3


def test_frozen_blocks_and_a_teacher_cost_a_forward_pass(trained, colours):
    keys = {"init_from": trained, "data.source": colours, "data.image_size": ""}
    keys |= {"transfer.freeze_blocks": 1, "augment.crop_padding": 0, "runtime.devices": 1}
    keys |= {"transfer.from_probe": False, "transfer.lora_rank": 0}
    assert per_image(vit_jax.load_config("finetune", keys)) == PATCHES + BLOCK + 3 * HEAD
    student = 2 * PATCHES + 3 * (BLOCK + HEAD)
    assert per_image(tiny_config(colours, {"teacher": trained})) == student + PATCHES + BLOCK + HEAD


@pytest.mark.slow
def test_a_loop_in_a_task_counts_its_turns(colours, tmp_path):
    (tmp_path / "mine.py").write_text("""
import jax, jax.numpy as jnp
from vit_jax.tasks import Classification
class Mine(Classification):
    def loss(self, outputs, targets):
        turn = lambda s: (s[0] + 1, s[1] @ jnp.eye(3))
        return super().loss(outputs, jax.lax.while_loop(lambda s: s[0] < 7, turn, (0, targets))[1])
""")
    keys = {"task": f"{tmp_path}/mine.py:Mine"}
    assert per_image(tiny_config(colours, keys)) == 2 * PATCHES + 3 * (BLOCK + HEAD) + 7 * 3 * 3
