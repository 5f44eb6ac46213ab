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

from vit_jax.cli.models import trust_in
from vit_jax.data.images.finding import PassedOver, find_pictures
from vit_jax.data.images.pictures import Reading, UnreadablePicture, read_picture
from vit_jax.inference.classifier import (
    Classifier,
    names_classes,
    predict_pixels,
    predictions_from,
    require_head,
)
from vit_jax.inference.inputs import fitted_picture
from vit_jax.inference.loader import load_classifier
from vit_jax.messages import listed, printable, say

CHUNK = 256  # Pictures read before their results are printed.
# Spreadsheets in many countries also start a new cell at a semicolon.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[-=+@])')


def run(arguments: argparse.Namespace) -> int:
    """A bad file is reported and the others are finished. The status is then 2."""
    model = load_classifier(arguments.model, trust_in(arguments), "predict")
    require_head(model)
    table, columns = csv.writer(sys.stdout, lineterminator="\n"), []
    if arguments.csv:  # The header must not wait for a picture that can be read.
        blank = np.zeros((1, len(model.class_names)), np.float32)
        columns = list(_columns(predictions_from(model, blank, arguments.top_k)[0]))
        table.writerow(map(_cell, ["path", *columns, "error"]))

    status = 0
    for path, error, found in _results(model, arguments.paths, arguments.top_k):
        if error:
            status = 2
            say(printable(f"Error: {path}: {error}."))
        if arguments.json:
            print(json.dumps({"path": path} | (found or {"error": error})))
        elif arguments.csv:
            cells = _columns(found)
            table.writerow(map(_cell, [path, *(cells.get(name, "") for name in columns), error]))
        elif names_classes(found):
            print(printable(path))
            for label, chance in zip(found["labels"], found["probabilities"], strict=True):
                print(f"  {chance:6.1%}  {printable(label)}")
        elif found:
            print(printable(path))
            for name, value in found.items():
                print(
                    printable(f"  {name}: {f'{value:.6g}' if isinstance(value, float) else value}")
                )
    return status


def _columns(prediction: dict[str, Any]) -> dict[str, Any]:
    if not names_classes(prediction):
        return prediction
    ranked = enumerate(zip(prediction["labels"], prediction["probabilities"], strict=True), 1)
    return {
        name: value
        for rank, (label, chance) in ranked
        for name, value in ((f"label_{rank}", label), (f"probability_{rank}", f"{chance:.6f}"))
    }


def _cell(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    if isinstance(value, int | float):  # A negative number is no formula.
        return str(value)
    return _FORMULA_START.sub(r"\1'", printable(str(value)))


def _results(
    model: Classifier, paths: list[str], top_k: int
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each path, with why it could not be read or else its prediction."""
    found = _files(paths)
    while results := list(itertools.islice(found, CHUNK)):
        pixels = []
        for result in results:
            try:
                if "error" not in result:
                    picture = read_picture(result["path"], Reading(model.preprocessing.bit_depth))
                    pixels.append(fitted_picture(picture, model.preprocessing))
            except UnreadablePicture as error:
                result["error"] = str(error)
        predictions = iter(predict_pixels(model, np.array(pixels), top_k))
        for result in results:
            why = result.get("error", "")
            yield result["path"], why, {} if why else next(predictions)


def _files(paths: list[str]) -> Iterator[dict[str, Any]]:
    for path in paths:
        left = PassedOver()
        files = list(find_pictures(path, passed_over=left)) if os.path.isdir(path) else [path]
        if left.files:
            say(
                f"Passed over {len(left.files):,} file(s) without a picture's extension. To read "
                f"one all the same, name it:{listed(left.files, 5)}"
            )
        if not files and not left.folders:
            left.folders[path] = "this folder has no pictures"
        yield from ({"path": file} for file in files)
        yield from ({"path": folder, "error": why} for folder, why in left.folders.items())
