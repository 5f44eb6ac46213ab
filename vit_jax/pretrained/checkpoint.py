"""What every importer shares: reading tensors, renaming them, and checking them against a model."""

import collections
import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict
from PIL import Image

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, listed, say, say_once
from vit_jax.models import ViT
from vit_jax.workdir.metadata import Weights, read_json

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
NOTHING = "(?!)"  # A pattern that matches no name.


@dataclasses.dataclass
class ImportedCheckpoint:
    """A model as its source describes it. `tensors` have our names, where we know theirs."""

    module: ViT
    tensors: Weights
    grid: tuple[int, int]  # The patches that the position embeddings were learned for.
    preprocessing: Preprocessing
    class_names: list[str]
    problem: str | None = None  # The transformers library's `problem_type`.
    spare: str = NOTHING  # A pattern for the tensors that have no part in the model's answers.
    absent: str = NOTHING  # A pattern for the biases that this family never has.
    antialias: bool = False  # Whether the source library antialiases when it resizes positions.
    text: Any = None  # The `Sentences` of a model with a text tower.

    @property
    def task(self) -> str:
        """Names the task. A lone output gets a sigmoid, since its softmax would always say 100%."""
        if self.problem == "regression":
            return "values"
        if self.problem == "multi_label_classification" or len(self.class_names) == 1:
            return "multi_label"
        return "classification"

    def weights(self, origin: str) -> Weights:
        """Returns exactly the model's parameters, and lists those that are missing or unused."""
        rows = self.grid[0] * self.module.patch_size
        columns = self.grid[1] * self.module.patch_size
        images = jax.ShapeDtypeStruct((1, rows, columns, 3), "float32")
        init = functools.partial(self.module.init, train=False)
        wanted = shapes_of(init, self.module.depth, self.tensors, origin, images)
        return matched(wanted, self.tensors, origin, self.spare, self.absent)


def shapes_of(init: Any, depth: int, tensors: Weights, origin: str, *inputs: Any) -> dict[str, Any]:
    """Returns the shapes of a model's parameters by name, without computing them."""
    if depth > len(tensors):  # Building such a model could take for ever.
        raise InputError(f"{origin} does not have the {depth:,} blocks that its config names.")
    return flatten_dict(jax.eval_shape(init, jax.random.key(0), *inputs)["params"], sep="/")


def matched(
    wanted: dict[str, Any], tensors: Weights, origin: str, spare: str, absent: str
) -> Weights:
    """Returns the `wanted` tensors. Only `absent` ones may lack, and `spare` ones be unused."""
    missing = sorted(wanted.keys() - tensors.keys())
    # A model that was built without these biases computes the same as one with zeros.
    optional = re.compile(rf".*attn/(query|key|value)/bias|{absent}")
    wrong = [f"{name}: missing" for name in missing if not optional.fullmatch(name)]
    wrong += [
        f"{name}: {tensors[name].shape}, where {x.shape} is needed"
        for name, x in wanted.items()
        if name in tensors and tensors[name].shape != x.shape
    ]
    if wrong:
        raise InputError(f"The weights of {origin} do not fit its config:{listed(wrong, 1000)}")
    if unexpected := [name for name in missing if not re.fullmatch(absent, name)]:
        say(f"Missing from {origin}, and set to zero:{listed(unexpected, 1000)}")
    unused = sorted(tensors.keys() - wanted.keys())
    if needed := [name for name in unused if not re.match(spare, name)]:
        what = f"its outputs depend on layers that our ViT lacks ({', '.join(needed[:5])})"
        raise unsupported(origin, what)
    if unused:
        say_once(f"Note: these weights of {origin} are not needed:{listed(unused, 1000)}")
    whole = tensors | {name: np.zeros(wanted[name].shape, np.float32) for name in missing}
    return {f"params/{name}": whole[name] for name in wanted}


def weight_files(folder: Path) -> list[str]:
    """Lists the single weights file, or else the shards that the index names, if any."""
    if (folder / WEIGHTS_FILE).is_file():
        return [WEIGHTS_FILE]
    if not (index := folder / INDEX_FILE).is_file():
        return []
    names = sorted(set(read_json(index)["weight_map"].values()))
    if outside := [name for name in names if not re.fullmatch(r"\w[\w.-]*", name)]:
        raise InputError(f"{index} names {outside[0]!r}, which is not a file in its own folder.")
    return names


def read_safetensors(folder: Path, wanted: str = "") -> Weights:
    """Reads the tensors whose names start with the pattern `wanted`, from one file or shards."""
    if not (names := weight_files(folder)):
        raise InputError(_no_safetensors(str(folder), [file.name for file in folder.iterdir()]))
    return read_files(folder, names, wanted)


def read_files(folder: Path, names: list[str], wanted: str) -> Weights:
    tensors: Weights = {}
    for name in names:
        try:
            with safetensors.safe_open(folder / name, "numpy") as file:
                keys = filter(re.compile(wanted).match, file.keys())
                tensors |= {key: file.get_tensor(key) for key in keys}
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(
                f"{folder / name} is cut short or damaged ({error}). Download or copy it again."
            ) from error
    return tensors


def _no_safetensors(origin: str, files: list[str]) -> str:
    if pickles := [name for name in files if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]:
        return (
            f"{origin} has its weights only as a pickle ({pickles[0]}), which can run code when it "
            "is read. Save it again as model.safetensors, with the library that made it."
        )
    return f"{origin} has no model.safetensors. Name a model that has its weights in that format."


def renamed(tensors: Weights, rules: dict[str, str]) -> Weights:
    """Converts PyTorch's names and layouts to ours. Each rule maps a pattern to our name."""
    result = {}
    while tensors:  # Emptied as it goes, so that a large model is never in memory twice.
        name, tensor = tensors.popitem()
        for pattern, ours in rules.items():
            if match := re.fullmatch(pattern + r"(?P<part>\.weight|\.bias)?", name):
                name = match.expand(ours)
                tensor = tensor.astype(np.float32, copy=False)
                if match["part"] == ".weight" and tensor.ndim > 1:
                    # PyTorch has [outputs, inputs, *window], and Flax [*window, inputs, outputs].
                    order = (*range(2, tensor.ndim), 1, 0)
                    name += "/kernel"
                    tensor = np.ascontiguousarray(tensor.transpose(order))
                elif match["part"]:
                    name += "/scale" if match["part"] == ".weight" else "/bias"
                break
        result[name] = tensor
    return result


def split_fused(tensors: Weights, fused: str, parts: tuple[str, ...]) -> None:
    """Splits each layer called `fused`, such as qkv, into the layers that it joins."""
    for name in [name for name in tensors if f"/{fused}/" in name]:
        for part, x in zip(parts, np.split(tensors.pop(name), len(parts), -1), strict=True):
            tensors[name.replace(fused, part)] = np.ascontiguousarray(x)


def square(size: Any, origin: str) -> int:
    """Returns the side of a square patch, which a config may give as one number or two."""
    if len(sides := set(np.ravel(size).tolist())) != 1:
        raise unsupported(origin, f"its patches of {size} are not square")
    return sides.pop()


def distinct(names: list[Any]) -> list[str]:
    """Makes class names distinct by adding their numbers. ImageNet has two called "crane"."""
    counts = collections.Counter(names)
    return [f"{name} ({n})" if counts[name] > 1 else str(name) for n, name in enumerate(names)]


def numbered_classes(count: int, origin: str) -> list[str]:
    if count:
        say(f"{origin} does not name its classes, so they are called 0 to {count - 1}.")
    return [str(number) for number in range(count)]


def unsupported(origin: str, what: str) -> InputError:
    return InputError(
        f"{origin} is not supported: {what}. The importers read ViT, DeiT, MAE, DINOv2, DINOv3, "
        "CLIP and SigLIP in the Hugging Face layout, the timm families that "
        "docs/reference/models.md lists, and Google's ViT .npz files."
    )


def with_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Adapts a convolution of RGB, [rows, columns, 3, outputs], by timm's rule.

    Its three filters are repeated in turn, and scaled so that their sum keeps about its size.
    """
    if channels == 1:
        return kernel.sum(axis=2, keepdims=True)
    return np.ascontiguousarray(kernel[:, :, np.arange(channels) % 3] * np.float32(3 / channels))


# A ViT at another resolution: more or fewer patches, and so more or fewer positions.


def resize_positions(
    positions: np.ndarray, old: tuple[int, int], new: tuple[int, int], antialias: bool = False
) -> np.ndarray:
    """Interpolates the patches' positions as an image (ViT paper, section 3.2).

    `positions` is [1, tokens, width]. The class and distillation tokens come first, and stay.
    """
    special, patches = np.split(positions[0], [positions.shape[1] - old[0] * old[1]])
    resize_matrix = _smooth if antialias else _bicubic
    down = resize_matrix(old[0], new[0])
    across = resize_matrix(old[1], new[1])
    grid = np.einsum("ia,jb,abw->ijw", down, across, patches.reshape(*old, -1), optimize=True)
    return np.concatenate([special, grid.reshape(new[0] * new[1], -1)])[None].astype(np.float32)


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns PyTorch's bicubic resize as a matrix [new, old]. JAX's and Pillow's differ."""
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    x = np.abs(centres - taps)
    weights = np.where(x <= 1, ((a + 2) * x - a - 3) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])


def _smooth(old: int, new: int) -> np.ndarray:
    """Returns the antialiased resize as a matrix. For that, PyTorch's filter is Pillow's."""
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return np.asarray(identity.resize((old, new), Image.Resampling.BICUBIC))
