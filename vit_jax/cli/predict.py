"""The `predict` command."""

import argparse
import csv
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from vit_jax.cli.models import named_classifier
from vit_jax.data.batches import on_all_cores
from vit_jax.data.images.named import named_pictures
from vit_jax.data.images.pictures import UnreadablePicture
from vit_jax.inference.classifier import (
    Classifier,
    familiarity_of,
    names_classes,
    predict_pixels,
    predictions_from,
    require_head,
    with_names,
)
from vit_jax.inference.inputs import fitted_file
from vit_jax.inference.zero_shot import PROMPT
from vit_jax.messages import InputError, printable, say
from vit_jax.tasks.multi_label import THRESHOLD

CHUNK = 64  # Pictures that the model takes at once. The next ones are read meanwhile.
# Spreadsheets in many countries also start a new cell at a semicolon.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[-=+@])')


def run(arguments: argparse.Namespace) -> int:
    """A bad file is reported and the others are finished. The status is then 2."""
    model = named_classifier(arguments, "predict")
    if arguments.labels is not None:
        model = with_names(model, arguments.labels, arguments.prompt or PROMPT)
    elif arguments.prompt:
        raise InputError("--prompt is a sentence around each of the --labels. Give those too.")
    require_head(model)
    top_k, tagged = arguments.top_k, model.metadata.task == "multi_label"
    table, columns = csv.writer(sys.stdout, lineterminator="\n"), []
    if arguments.csv:  # The header must not wait for a picture that can be read.
        blank = np.zeros((1, len(model.class_names)), np.float32)
        columns = [
            "path",
            *["labels"] * tagged,
            *_columns(predictions_from(model, blank, top_k)[0]),
        ]
        columns += ["error", *["familiarity", "familiar"] * bool(familiarity_of(model))]
        table.writerow(map(_cell, columns))

    status = 0
    ranks = len(model.class_names) if tagged and arguments.csv else top_k
    for path, error, found in _results(
        model, arguments.paths, ranks, max(CHUNK, arguments.batch_size)
    ):
        if error:
            status = 2
            say(printable(f"Error: {path}: {error}."))
        if arguments.json:
            print(json.dumps({"path": path} | (found or {"error": error})))
        elif arguments.csv:
            cells = found | _columns(found) | {"path": path, "error": error}
            if tagged and found:
                pairs = zip(found["labels"], found["probabilities"], strict=True)
                cells["labels"] = ";".join(tag for tag, chance in pairs if chance >= THRESHOLD)
            table.writerow(_cell(cells.get(name, "")) for name in columns)
        elif names_classes(found):
            print(
                printable(path)
                + "  (unfamiliar: perhaps none of these)" * (not found.get("familiar", True))
            )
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
        for name, value in ((f"label_{rank}", label), (f"probability_{rank}", f"{chance:.6g}"))
    }


def _cell(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    if isinstance(value, int | float):  # A negative number is no formula.
        return str(value)
    return _FORMULA_START.sub(r"\1'", printable(str(value)))


def _results(
    model: Classifier, paths: list[str], top_k: int, chunk_size: int
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each path, with why it could not be read or else its prediction."""

    def read(named: tuple[str, str]) -> tuple[str, np.ndarray | str]:
        try:
            return named[0], named[1] or fitted_file(named[0], model.preprocessing)
        except UnreadablePicture as error:
            return named[0], str(error)

    found = on_all_cores(read, named_pictures(paths), ahead=chunk_size)
    while chunk := list(itertools.islice(found, chunk_size)):
        pixels = np.array([x for _, x in chunk if not isinstance(x, str)])
        predictions = iter(predict_pixels(model, pixels, top_k))
        for path, result in chunk:
            yield (path, result, {}) if isinstance(result, str) else (path, "", next(predictions))
