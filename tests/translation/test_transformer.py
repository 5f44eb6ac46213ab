import functools
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.support import ROOT, assert_close, random_variables
from vit_jax.data.special_tokens import EOS, PAD, SOS, UNKNOWN
from vit_jax.models import Transformer
from vit_jax.runtime.kernels import LayerOptions
from vit_jax.translation import decoding
from vit_jax.translation.task import shifted, token_losses

WORDS = (4, 5)
MODULE = Transformer(6, width=8, depth=2, num_heads=2, residual_dropout=0.0)
SOURCE = jnp.array([[4, 5, 5, EOS], [5, EOS, PAD, PAD]])
TARGET = jnp.array([[SOS, 4, 4, 5], [SOS, 5, 4, PAD]])
VARIABLES = random_variables(MODULE, SOURCE, TARGET, train=False)
VARIABLES["params"]["tokens"]["embedding"] *= 3  # Sharper choices.
forward = jax.jit(lambda source, target: MODULE.apply(VARIABLES, source, target, train=False))


def test_no_position_sees_a_later_one():
    before, after = (
        np.array(forward(SOURCE, TARGET)),
        np.array(forward(SOURCE, TARGET.at[0, 2].set(5))),
    )
    np.testing.assert_array_equal(after[0, :2], before[0, :2])
    assert np.abs(after[0, 2:] - before[0, 2:]).max(axis=-1).min() > 1e-3


def test_padding_changes_no_real_logit_and_a_row_of_it_is_finite():
    logits = np.array(forward(np.pad(SOURCE, ((0, 1), (0, 3))), np.pad(TARGET, ((0, 1), (0, 1)))))
    assert_close(logits[:2, :4], forward(SOURCE, TARGET))
    assert np.isfinite(logits).all()


def test_the_smoothed_loss_equals_a_hand_value():
    logits = jnp.log(jnp.array([[[0.5, 0.25, 0.125, 0.125]]])) + 3
    expected = np.log(2) * (0.9 * 2 + 0.1 * (1 + 2 + 3 + 3) / 4)
    assert token_losses(logits, jnp.array([[1]]), 0.1)[0, 0] == pytest.approx(expected)


def test_fast_layers_and_remat_give_the_same_gradients():
    module = MODULE.clone(depth=1, pre_norm=True, residual_dropout=0.2)
    variables = random_variables(module, SOURCE, TARGET, train=False)

    def gradients(options):
        def loss(variables):
            with options.applied():
                return module.apply(
                    variables, SOURCE, TARGET, train=True, rngs=jax.random.key(0)
                ).var()

        return jax.jit(jax.grad(loss))(variables)

    assert_close(gradients(LayerOptions("cpu", remat=True)), gradients(LayerOptions()), 1e-4)


@pytest.fixture(autouse=True)
def short_outputs(monkeypatch):
    monkeypatch.setattr(decoding, "output_limit", lambda length: length + 1)


def search(source, **options):
    run = jax.jit(
        functools.partial(
            decoding.beam_search, MODULE, sos=SOS, eos=EOS, unknown=UNKNOWN, **options
        )
    )
    tokens, scores = jax.device_get(run(VARIABLES, source))
    return [row[row != PAD].tolist() for row in tokens], scores


def log_probabilities(source, outputs):
    """Of every token at every position, from the full pass."""
    targets = np.array([[*tokens, *[PAD] * (5 - len(tokens))] for tokens in outputs], np.int32)
    logits = np.array(forward(np.tile(source, (len(targets), 1)), shifted(targets)))
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("penalty", "use_cache"),
    [(0.0, True), (1.5, True), pytest.param(1.5, False, marks=pytest.mark.slow)],
)
def test_a_wide_beam_equals_exhaustive_search(penalty, use_cache):
    found, scores = search(SOURCE, beams=32, length_penalty=penalty, use_cache=use_cache)
    for row, limit in enumerate((5, 3)):  # Each by its own length, and with no padding.
        source = np.array(SOURCE)[row, : limit - 1]
        outputs = [
            [*(WORDS[i] for i in c), EOS] for n in range(limit) for c in np.ndindex((2,) * n)
        ]
        exact = [
            table[np.arange(len(tokens)), tokens].sum() / len(tokens) ** penalty
            for tokens, table in zip(outputs, log_probabilities(source, outputs), strict=True)
        ]
        assert found[row] == outputs[np.argmax(exact)]
        assert scores[row] == pytest.approx(max(exact), abs=1e-4)
    assert not penalty or max(map(len, found)) > 1


def test_one_beam_is_greedy():
    written = []
    while EOS not in written:
        table = log_probabilities(np.array(SOURCE)[0], [written])[0, len(written)]
        written.append(max([EOS] if len(written) == 4 else [EOS, *WORDS], key=table.__getitem__))
    assert search(SOURCE, beams=1, length_penalty=0.0)[0][0] == written


@pytest.mark.slow
@pytest.mark.parametrize("pre_norm", [False, True])
def test_logits_match_pytorch(pre_norm, tmp_path, peer_python):
    module = MODULE.clone(pre_norm=pre_norm)
    variables = random_variables(module, SOURCE, TARGET, train=False)
    weights = flatten_dict(variables["params"], sep="/")
    np.savez(tmp_path / "in.npz", source=SOURCE, target=TARGET, **weights)
    subprocess.run([peer_python, ROOT / "tests/peers/torch_transformer.py", tmp_path], check=True)
    ours = module.apply(variables, SOURCE, TARGET, train=False)
    assert_close(ours, np.load(tmp_path / "logits.npy"), 2e-5)
