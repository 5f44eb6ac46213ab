"""The `predict` command."""

import argparse
import csv
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from vit_jax.data.pictures import UnreadablePicture, find_pictures, read_picture
from vit_jax.inference.classifier import Classifier, predict_pixels, require_head
from vit_jax.inference.loader import load_classifier
from vit_jax.messages import printable, say

CHUNK = 256  # Pictures read before their results are printed.
# Spreadsheets in many countries also start a new cell at a semicolon.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[-=+@])')


def run(arguments: argparse.Namespace) -> int:
    """A bad file is reported and the others are finished. The status is then 2."""
    model = load_classifier(arguments.model, "predict")
    require_head(model)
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
            cells = [value for label, chance in best for value in (_cell(label), f"{chance:.6f}")]
            table.writerow([_cell(path), *(cells or [""] * 2 * top_k), _cell(error)])
        elif best:
            print(printable(path))
            for label, chance in best:
                print(f"  {chance:6.1%}  {printable(label)}")
    return status


def _cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return _FORMULA_START.sub(r"\1'", printable(text))


def _results(model: Classifier, paths: list[str], top_k: int) -> Iterator[dict[str, Any]]:
    found = _files(paths)
    while results := list(itertools.islice(found, CHUNK)):
        pixels = []
        for result in results:
            try:
                if "error" not in result:
                    pixels.append(model.preprocessing.fit(read_picture(result["path"])))
            except UnreadablePicture as error:
                result["error"] = str(error)
        predictions = iter(predict_pixels(model, np.array(pixels), top_k))
        for result in results:
            yield result if "error" in result else result | vars(next(predictions))


def _files(paths: list[str]) -> Iterator[dict[str, Any]]:
    for path in paths:
        unlisted: dict[str, str] = {}
        files = list(find_pictures(path, unlisted=unlisted)) if os.path.isdir(path) else [path]
        if not files and not unlisted:
            unlisted[path] = "this folder has no pictures"
        yield from ({"path": file} for file in files)
        yield from ({"path": folder, "error": why} for folder, why in unlisted.items())
