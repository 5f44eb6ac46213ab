"""Imported and exported models, beside the libraries that they come from and go to."""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import distance
from scipy.special import softmax

import vit_jax
from benchmarks import harness
from vit_jax.data.decoding import read_image
from vit_jax.data.neighbours import unit
from vit_jax.datasets.sources.folder import find_images
from vit_jax.export import export

VIT_B = "google/vit-base-patch16-224"
DINO = "facebook/dinov2-small"
TOWERS = (
    "google/siglip-base-patch16-224",
    "facebook/dinov2-with-registers-small",
    "facebook/vit-mae-base",
)
PEER = harness.ROOT / "benchmarks" / "transformers_peer.py"
LIBRARY_PROMPT = "This is a photo of {}."
PROMPTS = (
    "{}",
    "a {}",
    LIBRARY_PROMPT,
    "This is a photo of a {}.",
    "a photo of {}.",
    "a photo of a {}.",
    "a photo of the {}.",
    "an image of a {}.",
)
VEHICLES = ("airplane", "automobile", "ship", "truck")


def library() -> None:
    """Imported models beside the transformers library.

    python -m benchmarks.pretrained library IMAGES_FOLDER --peer-python=PYTHON_WITH_TRANSFORMERS
    """
    parser = harness.parser_with_peer(library.__doc__)
    parser.add_argument("images")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in (VIT_B, DINO):
            file = Path(scratch, "expected.npz")
            harness.run(args.peer_python, PEER, "outputs", name, args.images, file)
            rows += differences(name, dict(np.load(file)))
    harness.print_table(["model", "output", "largest difference"], rows)


def differences(name: str, expected: dict[str, np.ndarray]) -> list[list[str]]:
    import jax

    from vit_jax.runtime.kernels import LayerOptions

    model = vit_jax.load(f"hf:{name}")
    module = model.module

    def forward(variables: Any, images: Any, kernels_for: str | None = "cpu") -> np.ndarray:
        with LayerOptions(kernels_for).applied():
            apply = jax.jit(lambda v, x: module.apply(v, x, train=False, mutable="outputs"))
            logits, sown = apply(variables, images)
        return np.asarray(logits if model.class_names else sown["outputs"]["tokens"][0])

    outputs = expected["outputs"]
    files = list(map(str, expected["files"]))
    what = "logits" if model.class_names else "final hidden states"
    found = {f"{what}, from its tensors": forward(model.variables, expected["inputs"]) - outputs}
    with jax.enable_x64():
        variables, inputs = jax.tree.map(np.float64, (model.variables, expected["inputs"]))
        found["the same, both in float64"] = forward(variables, inputs, None) - expected["exact"]
    found["the library's float32 from its float64"] = outputs - expected["exact"]
    if model.class_names:
        ours = [p.probabilities for p in model.predict(files, top_k=outputs.shape[1])]
        found[f"probabilities, from {len(files)} files"] = ours + np.sort(
            -softmax(outputs, axis=-1)
        )
    else:
        features = model.embed(files)[:, : outputs.shape[-1]]
        found[f"class token, from {len(files)} files"] = features - outputs[:, 0]
    return [[f"`{name}`", what, f"{np.abs(gap).max():.1e}"] for what, gap in found.items()]


def towers() -> None:
    """SigLIP, DINOv2 with registers and MAE beside the transformers library, from the same files.

    python -m benchmarks.pretrained towers IMAGES_FOLDER --peer-python=PYTHON_WITH_TRANSFORMERS
    """
    parser = harness.parser_with_peer(towers.__doc__)
    parser.add_argument("images")
    args = parser.parse_args()
    rows = []
    for name in TOWERS:
        with tempfile.TemporaryDirectory() as scratch:
            harness.run(args.peer_python, PEER, "features", name, args.images, f"{scratch}/x.npz")
            expected = dict(np.load(f"{scratch}/x.npz"))
        model = vit_jax.load(f"hf:{name}")
        files = expected["files"].tolist()
        ours = np.float64(model.embed(files)[:, : expected["features"].shape[1]])
        row = [
            f"`{name}`",
            f"{max(map(distance.cosine, ours, np.float64(expected['features']))):.1e}",
            "",
        ]
        if labels := list(expected.get("labels", [])):
            found = model.predict(files, len(labels), labels=labels, prompt=LIBRARY_PROMPT)
            ours = [[x.probabilities[x.labels.index(label)] for label in labels] for x in found]
            row[-1] = f"{np.abs(ours - expected['probabilities']).max():.1e}"
        rows.append(row)
    harness.print_table(["model", "1 - cosine of the features", "probabilities"], rows)


def prompts() -> None:
    """SigLIP's zero-shot accuracy with each prompt, on training images only.

    python -m benchmarks.pretrained prompts CIFAR10/train EUROSAT/train FLOWERS [--images=200]
    """
    parser = argparse.ArgumentParser(description=prompts.__doc__)
    for name in ("cifar10", "eurosat", "flowers"):
        parser.add_argument(name, type=Path, help="a folder with a folder for each class")
    parser.add_argument("--images", type=int, default=200, help="from each data set")
    args = parser.parse_args()
    model = vit_jax.load(f"hf:{TOWERS[0]}")

    def sample(root: Path) -> tuple[np.ndarray, list[str]]:
        """The features and class names of equally many images from each class."""
        folders = sorted(root.glob("*/"))
        random = np.random.default_rng(0)
        each = args.images // len(folders)
        drawn = (random.permutation(sorted(find_images(folder)))[:each] for folder in folders)
        files = np.concatenate(list(drawn)).tolist()
        names = [re.sub(r"(?<=[a-z])(?=[A-Z])", " ", Path(file).parent.name) for file in files]
        return unit(model.embed(files)), names

    def accuracy(prompt: str, features: np.ndarray, truth: list[str]) -> float:
        names = sorted(set(truth))
        text = unit(model.require_text_tower("").embed([prompt.format(name) for name in names]))
        return float(np.mean(np.array(names)[(features @ text.T).argmax(axis=1)] == truth))

    features, names = sample(args.cifar10)
    problems = {
        "CIFAR-10": (features, names),
        "animal or vehicle": (features, ["vehicle" if x in VEHICLES else "animal" for x in names]),
        "EuroSAT": sample(args.eurosat),
        "flowers": sample(args.flowers),
    }
    rows = []
    for prompt in PROMPTS:
        scores = [accuracy(prompt, *problem) for problem in problems.values()]
        rows.append([f"`{prompt}`", *(f"{x:.1%}" for x in (*scores, np.mean(scores)))])
    harness.print_table(["prompt", *problems, "mean"], rows)


def largest_difference(name: str, files: list[str]) -> float:
    import onnxruntime

    model = vit_jax.load(name)
    pixels = np.stack([model.preprocessing.fit(read_image(file)) for file in files])
    with tempfile.TemporaryDirectory() as scratch:
        export(model, "onnx", file := Path(scratch, "model.onnx"))
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {"pixels": pixels.astype(np.float32)})
    return np.abs(actual - softmax(model.outputs(pixels), axis=-1)).max()


def onnx() -> None:
    """How far ONNX Runtime's probabilities are from ours, on real images. Needs the `onnx` extra.

    python -m benchmarks.pretrained onnx IMAGES_FOLDER MODEL...
    """
    parser = argparse.ArgumentParser(description=onnx.__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    files = list(find_images(args.images))
    rows = [[f"`{name}`", f"{largest_difference(name, files):.1e}"] for name in args.models]
    harness.print_table(["model", f"largest difference over {len(files)} images"], rows)


if __name__ == "__main__":
    harness.choose(library, towers, prompts, onnx)
