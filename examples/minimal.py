"""Mini-ViT on CIFAR-10 in one file: the model, the data, the training step and the loop.

    python examples/minimal.py                               # 20 epochs of CIFAR-10
    python examples/minimal.py --steps=100 --data=digits     # a quick try, with no download

The model, recipe and initial values are those of configs/mini_vit.py. Nothing is imported from
vit_jax, so you can paste this file into a notebook and change whatever you like.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from jax import Array

IMAGE_SIZE = 32
PATCH_SIZE = 4
GRID = IMAGE_SIZE // PATCH_SIZE  # 8 patches on a side.
WIDTH = 128
DEPTH = 4
NUM_HEADS = 4
NUM_CLASSES = 10

EPOCHS = 20
BATCH_SIZE = 128
MICRO_BATCH = 8  # So few images fit in a CPU's cache. On a GPU, set this to BATCH_SIZE.
LEARNING_RATE = 3e-4
WEIGHT_DECAY = 0.05
CROP_PADDING = 4

Params = dict[str, Any]
Split = tuple[np.ndarray, np.ndarray]  # uint8 images [count, 32, 32, 3], and their labels.


# The model (Dosovitskiy et al. 2021, "An Image is Worth 16x16 Words", section 3.1).


class Attention(nn.Module):
    """Computes softmax(Q K^T / sqrt(head_dim)) V in each head, and mixes the heads' results."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        head_dim = WIDTH // NUM_HEADS

        def heads(name: str) -> Array:  # [batch, heads, tokens, head_dim]
            projected = nn.Dense(WIDTH, name=name)(x)
            return projected.reshape(len(x), -1, NUM_HEADS, head_dim).swapaxes(1, 2)

        scores = heads("query") @ heads("key").mT * head_dim**-0.5  # [batch, heads, 65, 65]
        mixed = jax.nn.softmax(scores) @ heads("value")
        return nn.Dense(WIDTH, name="out")(mixed.swapaxes(1, 2).reshape(x.shape))


class Mlp(nn.Module):
    """Widens each token, applies the non-linearity, and narrows the token again."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(4 * WIDTH, name="expand")(x)
        x = 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))  # GELU, a smooth ReLU.
        return nn.Dense(WIDTH, name="project")(x)


class Block(nn.Module):
    """Attention mixes the tokens, then an MLP works on each token alone."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x + Attention(name="attn")(nn.LayerNorm(name="attn_norm")(x))
        return x + Mlp(name="mlp")(nn.LayerNorm(name="mlp_norm")(x))


class ViT(nn.Module):
    """Maps normalised images [batch, 32, 32, 3] to logits [batch, 10]."""

    @nn.compact
    def __call__(self, images: Array) -> Array:
        batch = len(images)
        patches = images.reshape(batch, GRID, PATCH_SIZE, GRID, PATCH_SIZE, 3).swapaxes(2, 3)
        x = nn.Dense(WIDTH, name="patches")(patches.reshape(batch, GRID * GRID, -1))
        cls_token = self.param("cls_token", nn.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(cls_token, (batch, 1, 1)), x], axis=1)  # [batch, 65, 128]
        x = x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for index in range(DEPTH):
            x = Block(name=f"block_{index}")(x)
        x = nn.LayerNorm(name="norm")(x)
        return nn.Dense(NUM_CLASSES, name="head")(x[:, 0])  # The head reads the class token.


def initial_params(key: Array) -> Params:
    """Draws the weights, then sets them so that each patch starts by attending to its neighbours.

    This is the mimetic initialisation of Trockman and Kolter 2023 (arXiv:2305.09828).
    """
    params = ViT().init(key, jnp.zeros((1, IMAGE_SIZE, IMAGE_SIZE, 3)))["params"]
    # Half of a patch's position encodes its row in sines and cosines, and half its column.
    channel = np.arange(WIDTH // 2)
    angles = np.arange(GRID)[:, None] * float(GRID) ** -(channel // 2 * 2 / len(channel))
    waves = np.where(channel % 2, np.cos(angles), np.sin(angles))
    table = np.concatenate([np.repeat(waves, GRID, axis=0), np.tile(waves, (GRID, 1))], axis=1)
    params["positions"] = params["positions"].at[0, 1:].set(table)
    for index in range(DEPTH):
        attn = params[f"block_{index}"]["attn"]
        attn["key"]["kernel"] = attn["query"]["kernel"]
        attn["out"]["kernel"] = -0.4 * attn["value"]["kernel"].T
    return params


# The data.


def load_cifar10() -> tuple[Split, Split]:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    tf.config.set_visible_devices([], "GPU")  # TensorFlow would take the GPU's memory from JAX.
    splits = tfds.load("cifar10", split=["train", "test"], batch_size=-1, as_supervised=True)
    return tuple(tfds.as_numpy(splits))


def load_digits() -> tuple[Split, Split]:
    """Returns scikit-learn's 8x8 grey digits, enlarged to CIFAR-10's shape."""
    from sklearn import datasets

    digits = datasets.load_digits()
    images = np.kron(digits.images[..., None] * 255 / 16, np.ones((4, 4, 3))).astype(np.uint8)
    return (images[:1500], digits.target[:1500]), (images[1500:], digits.target[1500:])


@jax.jit
@jax.vmap
def crop_and_flip(key: Array, image: Array) -> Array:
    """Shifts an image by a few pixels, and mirrors it half of the time. vmap adds the batch."""
    crop_key, flip_key = jax.random.split(key)
    top, left = jax.random.randint(crop_key, (2,), 0, 2 * CROP_PADDING + 1)
    padded = jnp.pad(image, [(CROP_PADDING, CROP_PADDING), (CROP_PADDING, CROP_PADDING), (0, 0)])
    image = jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)
    return jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image)


# Training.


def make_optimizer(steps: int, steps_per_epoch: int) -> optax.GradientTransformation:
    """Returns AdamW, with one epoch of warm-up and then a cosine decay to zero."""
    warmup = min(steps_per_epoch, steps // 5)
    first_rate = LEARNING_RATE / (warmup + 1)
    schedule = optax.warmup_cosine_decay_schedule(first_rate, LEARNING_RATE, warmup, steps)

    def is_matrix(params: Params) -> Params:  # Biases, norms and positions get no weight decay.
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)

    return optax.adamw(schedule, weight_decay=WEIGHT_DECAY, mask=is_matrix)


def cross_entropy(params: Params, images: Array, labels: Array) -> Array:
    logits = ViT().apply({"params": params}, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def train_step(state: TrainState, images: Array, labels: Array) -> tuple[TrainState, Array]:
    """Returns the state after one update, and the batch's loss before that update."""
    count = len(images) // MICRO_BATCH

    # The batch's loss and gradient are the means of its micro-batches' losses and gradients.
    def add_micro_batch(mean: Any, micro_batch: tuple[Array, Array]) -> tuple[Any, None]:
        loss_and_grads = jax.value_and_grad(cross_entropy)(state.params, *micro_batch)
        return jax.tree.map(lambda total, x: total + x / count, mean, loss_and_grads), None

    zeros = jax.tree.map(jnp.zeros_like, (0.0, state.params))
    micro_batches = (images.reshape(count, -1, *images.shape[1:]), labels.reshape(count, -1))
    (loss, grads), _ = jax.lax.scan(add_micro_batch, zeros, micro_batches)
    return state.apply_gradients(grads=grads), loss


@jax.jit
def accuracy(params: Params, images: Array, labels: Array) -> Array:
    def predict(image: Array) -> Array:
        return jnp.argmax(jnp.asarray(ViT().apply({"params": params}, image[None])))

    return (jax.lax.map(predict, images, batch_size=MICRO_BATCH) == labels).mean()


def main(data: str = "cifar10", steps: int = 0, seed: int = 0) -> TrainState:
    load = load_digits if data == "digits" else load_cifar10
    (train_images, train_labels), (test_images, test_labels) = load()
    # A float32 sum over so many pixels would be far off, so the statistics use float64.
    mean = train_images.mean(axis=(0, 1, 2), dtype=np.float64, keepdims=True)
    std = train_images.std(axis=(0, 1, 2), dtype=np.float64, keepdims=True)

    def normalize(images: Any) -> Array:
        return (jnp.asarray(images, jnp.float32) - mean) / std

    steps_per_epoch = len(train_images) // BATCH_SIZE
    steps = steps or EPOCHS * steps_per_epoch
    init_key, augment_key = jax.random.split(jax.random.key(seed))
    shuffler = np.random.default_rng(seed)
    params = jax.jit(initial_params)(init_key)
    optimizer = make_optimizer(steps, steps_per_epoch)
    state = TrainState.create(apply_fn=ViT().apply, params=params, tx=optimizer)

    for first_step in range(0, steps, steps_per_epoch):  # One epoch at a time.
        order = shuffler.permutation(len(train_images))
        losses = []
        for index in range(min(steps_per_epoch, steps - first_step)):
            rows = order[index * BATCH_SIZE : (index + 1) * BATCH_SIZE]
            keys = jax.random.split(jax.random.fold_in(augment_key, state.step), BATCH_SIZE)
            images = normalize(crop_and_flip(keys, train_images[rows]))
            state, loss = train_step(state, images, train_labels[rows])
            losses.append(loss)
        score = accuracy(state.params, normalize(test_images), test_labels)
        report = f"train loss {np.mean(losses):.4f}, test accuracy {score:.2%}"
        print(f"step {state.step} of {steps}: {report}", flush=True)

    checkpoint = Path(tempfile.mkdtemp(prefix="mini_vit_")) / "params"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(checkpoint, state.params)
    print(f"Saved the weights in {checkpoint}")
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains Mini-ViT.")
    parser.add_argument("--data", choices=["cifar10", "digits"], default="cifar10")
    parser.add_argument("--steps", type=int, default=0, help="default: 20 epochs")
    in_notebook = "ipykernel" in sys.modules  # A notebook's command line belongs to its kernel.
    arguments = parser.parse_args([] if in_notebook else None)
    state = main(arguments.data, arguments.steps)
