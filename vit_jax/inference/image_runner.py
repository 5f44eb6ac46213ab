"""An image model's forward pass over pixels that already have its size, on every device."""

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.interpreters.partial_eval import dce_jaxpr
from ml_collections import ConfigDict

from vit_jax.cache import MAX_ARRAY_BYTES, cache_folder, cached_rows, digest, recall, remember
from vit_jax.config.builders import build_runtime
from vit_jax.data.decoding import DECODER
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.inference import int8
from vit_jax.inference.inputs import FittedImages
from vit_jax.inference.onnx_graph import graph_of
from vit_jax.messages import InputError, cannot_write
from vit_jax.models.backbone import recording_head
from vit_jax.runtime import jaxprs
from vit_jax.runtime.forward import Forward
from vit_jax.runtime.kernels import bfloat16
from vit_jax.runtime.placement import Placement, Runtime, cpu_micro_batch
from vit_jax.runtime.precision import warn_if_slower
from vit_jax.workdir.metadata import Weights

Pixels = ImageSplit | FittedImages | np.ndarray  # The last is [images, rows, columns, channels].
Pick = Callable[[Any, dict[str, Any], list[jax.Array]], jax.Array]


def pick_outputs(outputs: Any, sown: dict[str, Any], head_inputs: list[jax.Array]) -> jax.Array:
    """Picks the model's outputs, which for a model with no head are its features."""
    return outputs


def pick_features(outputs: Any, sown: dict[str, Any], head_inputs: list[jax.Array]) -> jax.Array:
    if not (found := sown.get("features") or head_inputs):
        raise InputError(
            'embed cannot find this model\'s features. Name the last layer "head", or call '
            'self.sow("outputs", "features", x).'
        )
    return found[0]


def pick_head_inputs(outputs: Any, sown: dict[str, Any], head_inputs: list[jax.Array]) -> jax.Array:
    return head_inputs[0] if head_inputs else sown.get("features", [outputs])[0]


def pick_summary(outputs: Any, sown: dict[str, Any], head_inputs: list[jax.Array]) -> jax.Array:
    """Picks the vector that familiarity compares: what the head reads, unless that is many."""
    pick = pick_features if "blocks" in sown else pick_head_inputs
    return pick(outputs, sown, head_inputs)


def pick_outputs_and_summary(*found: Any) -> jax.Array:
    return jax.numpy.concatenate([pick_outputs(*found), pick_summary(*found)], axis=-1)


def picked(
    module: nn.Module, preprocessing: Preprocessing, pick: Pick
) -> Callable[[Any, jax.Array], jax.Array]:
    return lambda variables, pixels: pick_from(
        module, pick, variables, preprocessing.normalize(pixels)
    )


def pick_from(module: nn.Module, pick: Pick, variables: Any, images: jax.Array) -> jax.Array:
    with recording_head() as calls:
        outputs, sown = module.apply(variables, images, train=False, mutable="outputs")
    return pick(outputs, sown.get("outputs", {}), [features for features, _ in calls])


def forward_of(
    module: nn.Module, preprocessing: Preprocessing, placement: Placement, pick: Pick = pick_outputs
) -> Forward:
    return Forward(picked(module, preprocessing, pick), placement)


def batches_of(
    forward: Forward, variables: Any, pixels: Pixels, title: str | None
) -> Iterator[np.ndarray]:
    read = pixels.pixels if isinstance(pixels, ImageSplit) else pixels.__getitem__
    streamed = isinstance(pixels, ImageSplit) and pixels.streamed
    return forward.batches(variables, read, len(pixels), streamed=streamed, title=title)


class ImageRunner:
    """Runs a model in a chosen precision. Nothing goes to the devices until the first run."""

    def __init__(
        self,
        module: nn.Module,
        weights: Weights,
        preprocessing: Preprocessing,
        runtime: Runtime,
        precision: str = "float32",
    ) -> None:
        self.module = module
        self.weights = weights
        self.preprocessing = preprocessing
        self.precision = precision
        self._runtime = runtime
        size = sum(array.nbytes for array in weights.values())
        micro_batch = cpu_micro_batch(module, preprocessing.size)
        placement = Placement.choose(runtime, micro_batch, size)
        if precision == "bfloat16":
            layers = bfloat16.with_bfloat16(placement.layers)
            placement = dataclasses.replace(placement, layers=layers)
        self._placement = placement
        self._identity = functools.cache(self.identity)
        in_jax = functools.partial(forward_of, module, preprocessing, placement)
        self._forward = functools.cache(self._in_int8 if precision == "int8" else in_jax)

    def with_model(self, module: nn.Module, weights: Weights) -> "ImageRunner":
        return ImageRunner(module, weights, self.preprocessing, self._runtime, self.precision)

    @functools.cached_property
    def _placed(self) -> Any:
        weights = bfloat16.rounded(self.weights) if self.precision == "bfloat16" else self.weights
        return self._placement.put_weights(unflatten_dict(weights, sep="/"))

    def run(self, pick: Pick, pixels: Pixels, title: str | None = None) -> np.ndarray:
        return np.concatenate(list(self.batches(pick, pixels, title)))

    def batches(self, pick: Pick, pixels: Pixels, title: str | None = None) -> Iterable[np.ndarray]:
        warn_if_slower(self.precision, self.weights)
        forward: Any = self._forward(pick)
        if self.precision != "int8":
            return batches_of(forward, self._placed, pixels, title)
        read = pixels.pixels if isinstance(pixels, ImageSplit) else pixels.__getitem__
        return forward(read, len(pixels), title)

    def identity(self, pick: Pick) -> str:
        """Hashes the operations and weights that `pick` depends on, as a key for the cache."""
        variables = unflatten_dict(self.weights, sep="/")
        pixels = jax.ShapeDtypeStruct((1, *self.preprocessing.shape), self.preprocessing.dtype)
        whole = jax.make_jaxpr(picked(self.module, self.preprocessing, pick))(variables, pixels)
        needed, used = dce_jaxpr(whole.jaxpr, [True])
        weights = itertools.compress(jax.tree.leaves(variables), used)
        signature = int8.signature if self.precision == "int8" else bfloat16.signature
        return digest(
            jaxprs.fingerprint(needed, *whole.consts, *weights),
            self.precision != "float32" and (self.precision, signature()),
        )

    def _in_int8(self, pick: Pick) -> int8.Int8Forward:
        def graph() -> Any:
            variables = jax.tree.map(jax.numpy.asarray, unflatten_dict(self.weights, sep="/"))
            function = functools.partial(pick_from, self.module, pick, variables)
            return graph_of(function, self.preprocessing, "outputs", "int8")[0]

        return int8.Int8Forward(self._identity(pick), graph)

    def cached(self, split: ImageSplit, title: str, pick: Pick = pick_features) -> np.ndarray:
        """Like `run`, but an image goes through a model only once, whichever command asks."""
        if jax.process_count() > 1:  # Hosts compute together, so none may skip what it has.
            return self.run(pick, split, title)
        key = self._key(pick)
        return cached_rows(key, split.hashes, lambda rows: self.run(pick, split.take(rows), title))

    def cached_maps(self, split: ImageSplit, title: str, pick: Pick) -> np.ndarray:
        """Like `cached`, for feature maps. Being large, they go in a temporary file in 16 bits."""
        model = self._key(pick)
        keys = [digest(model, each) for each in split.hashes.tolist()]
        is_alone = jax.process_count() == 1
        missing: list[int] = []
        try:
            with scratch_file() as file:

                def put(row: int, maps: np.ndarray) -> tuple[int, ...]:
                    file.seek(row * maps.nbytes)
                    file.write(maps.tobytes())
                    return maps.shape

                for row, key in enumerate(keys):
                    if stored := is_alone and recall(key):
                        shape = put(row, stored["maps"])
                    else:
                        missing.append(row)
                batches = (
                    self.batches(pick, split.take(np.array(missing)), title) if missing else ()
                )
                for row, found in zip(missing, itertools.chain.from_iterable(batches), strict=True):
                    maps = found.astype(np.float16)
                    shape = put(row, maps)
                    # The maps of a larger split would only push each other out of the cache.
                    if len(keys) * maps.nbytes < MAX_ARRAY_BYTES / 2:
                        remember(keys[row], {"maps": maps})
                file.flush()
                return np.memmap(file, np.float16, "r", shape=(len(keys), *shape))
        except OSError as error:
            raise cannot_write("the features", error, "ANNOTATED_VIT_CACHE") from error

    def _key(self, pick: Pick) -> str:
        fit = self.preprocessing
        if not fit.values:  # For RGB, `first_page` only says whether a file is refused.
            fit = dataclasses.replace(fit, first_page=True)
        fitting = dataclasses.astuple(fit)
        return digest(self._identity(pick), DECODER, fitting, jax.default_backend())


def scratch_file() -> IO[bytes]:
    """Opens a nameless file on the cache's disk. The system's temporary folder may be in memory."""
    cache_folder("arrays").mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache_folder("arrays"))


def inference_runtime(config: ConfigDict, batch_size: int = 0) -> Runtime:
    """Returns a stored run's choice of kernels, but not its devices, which may be gone."""
    trained = build_runtime(config)
    return Runtime(
        fast_layers=trained.fast_layers, skip_unread=trained.skip_unread, batch_size=batch_size
    )
