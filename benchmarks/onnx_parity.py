"""How far ONNX Runtime's probabilities are from ours, on real pictures. Needs the `onnx` extra.

python -m benchmarks.onnx_parity PICTURES_FOLDER MODEL...
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import vit_jax
from benchmarks import harness
from vit_jax.data.pictures import find_pictures, read_picture
from vit_jax.evaluation import softmax
from vit_jax.export import export
from vit_jax.inference.classifier import logits_of


def largest_difference(name: str, files: list[str]) -> float:
    model = vit_jax.load(name)
    pixels = np.stack([model.preprocessing.fit(read_picture(file)) for file in files])
    with tempfile.TemporaryDirectory() as scratch:
        export(model, "onnx", file := Path(scratch, "model.onnx"))
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {"pixels": pixels.astype(np.float32)})
    return np.abs(actual - softmax(logits_of(model, pixels))).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    files = list(find_pictures(args.pictures))
    rows = [[f"`{name}`", f"{largest_difference(name, files):.1e}"] for name in args.models]
    harness.print_table(["model", f"largest difference over {len(files)} pictures"], rows)


if __name__ == "__main__":
    main()
