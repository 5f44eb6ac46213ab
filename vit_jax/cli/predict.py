"""The `predict` command."""

import argparse
import csv
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from vit_jax.cli.text import cell, printable
from vit_jax.data.pictures import UnreadablePicture, find_pictures, read_picture
from vit_jax.inference import Classifier
from vit_jax.inference.loader import load_classifier
from vit_jax.messages import say

CHUNK = 256  # Pictures read before their results are printed.


def run(arguments: argparse.Namespace) -> int:
    """A bad file is reported and the others are finished. The status is then 2."""
    model = load_classifier(arguments.model, "predict")
    model.require_head()
    top_k = min(arguments.top_k, len(model.class_names))
    table = csv.writer(sys.stdout, lineterminator="\n")
    if arguments.csv:
        ranks = [f"{name}_{rank + 1}" for rank in range(top_k) for name in ("label", "probability")]
        table.writerow(["path", *ranks, "error"])

    status = 0
    for result in _results(model, arguments.paths, top_k):
        path, error = result["path"], result.get("error", "")
        best = list(zip(result.get("labels", ()), result.get("probabilities", ()), strict=True))
        if error:
            status = 2
            say(printable(f"Error: {path}: {error}."))
        if arguments.json:
            print(json.dumps(result))
        elif arguments.csv:
            cells = [value for label, chance in best for value in (cell(label), f"{chance:.6f}")]
            table.writerow([cell(path), *(cells or [""] * 2 * top_k), cell(error)])
        elif best:
            print(printable(path))
            for label, chance in best:
                print(f"  {chance:6.1%}  {printable(label)}")
    return status


def _results(model: Classifier, paths: list[str], top_k: int) -> Iterator[dict[str, Any]]:
    files = [
        f for path in paths for f in ((os.path.isdir(path) and [*find_pictures(path)]) or [path])
    ]
    for start in range(0, len(files), CHUNK):
        results: list[dict[str, Any]] = [{"path": path} for path in files[start : start + CHUNK]]
        pixels = []
        for result in results:
            try:
                if os.path.isdir(result["path"]):
                    raise UnreadablePicture("this folder has no pictures")
                pixels.append(model.preprocessing.fit(read_picture(result["path"])))
            except UnreadablePicture as error:
                result["error"] = str(error)
        predictions = iter(model.predict_pixels(pixels, top_k))
        for result in results:
            yield result if "error" in result else result | vars(next(predictions))
