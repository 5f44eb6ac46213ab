"""Imported models beside the transformers library: the same outputs, and ViT-B/16's speed.

    python -m benchmarks.pretrained PICTURES_FOLDER --peer-python=PYTHON_WITH_TRANSFORMERS

Our rate is the public `predict`, from pixels to class names. The library's is its model alone, at
the best of three batch sizes.
"""

import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, speed

VIT_B, DINO = "google/vit-base-patch16-224", "facebook/dinov2-small"
PEER = harness.ROOT / "benchmarks" / "transformers_peer.py"


def main() -> None:
    parser = harness.parser_with_peer(__doc__)
    parser.add_argument("pictures")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--infer", action="store_true", help="only time our inference")
    args = parser.parse_args()
    if args.infer:
        return print(json.dumps({"images_per_second": our_rate()}))

    rounds = defaultdict(list)
    for _ in range(args.rounds):
        ours = (sys.executable, "-m", "benchmarks.pretrained", args.pictures, "--infer")
        rounds["ours"].append(harness.run(*ours))
        rounds["peer"].append(harness.run(args.peer_python, PEER, "speed", VIT_B))
    if rounds:
        print(f"{harness.machine()}, transformers {rounds['peer'][0].output['version']}\n")
        speed.print_rates("ViT-B/16 inference", rounds)

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in (VIT_B, DINO):
            file = Path(scratch, "expected.npz")
            harness.run(args.peer_python, PEER, "outputs", name, args.pictures, file)
            rows += differences(name, dict(np.load(file)))
    harness.print_table(["model", "output", "largest difference"], rows)


def differences(name: str, expected: dict[str, np.ndarray]) -> list[list[str]]:
    import jax

    import vit_jax
    from vit_jax.evaluation import softmax
    from vit_jax.runtime.layers import LayerOptions

    model = vit_jax.load(f"hf:{name}")
    module = model.module.clone(skip_unread=bool(model.class_names))

    def forward(variables: Any, images: Any, fast_on: str | None = "cpu") -> np.ndarray:
        with LayerOptions(fast_on).applied():
            apply = jax.jit(lambda v, x: module.apply(v, x, train=False, mutable="outputs"))
            logits, sown = apply(variables, images)
        return np.asarray(logits if model.class_names else sown["outputs"]["tokens"][0])

    outputs, files = expected["outputs"], list(map(str, expected["files"]))
    what = "logits" if model.class_names else "final hidden states"
    found = {f"{what}, from its tensors": forward(model.variables, expected["inputs"]) - outputs}
    with jax.enable_x64():
        variables, inputs = jax.tree.map(np.float64, (model.variables, expected["inputs"]))
        found["the same, both in float64"] = forward(variables, inputs, None) - expected["exact"]
    found["the library's float32 from its float64"] = outputs - expected["exact"]
    if model.class_names:
        ours = [p.probabilities for p in model.predict(files, top_k=outputs.shape[1])]
        found[f"probabilities, from {len(files)} files"] = ours + np.sort(-softmax(outputs))
    else:
        features = model.embed(files)[:, : outputs.shape[-1]]
        found[f"class token, from {len(files)} files"] = features - outputs[:, 0]
    return [[f"`{name}`", what, f"{np.abs(gap).max():.1e}"] for what, gap in found.items()]


def our_rate() -> float:
    import vit_jax

    model, seconds = vit_jax.load(f"hf:{VIT_B}"), []
    pixels = np.random.default_rng(0).integers(256, size=(16, 224, 224, 3), dtype=np.uint8)
    for _ in range(4):
        started = time.perf_counter()
        model.predict(pixels)
        seconds.append(time.perf_counter() - started)
    return len(pixels) / statistics.median(seconds[1:])


if __name__ == "__main__":
    main()
