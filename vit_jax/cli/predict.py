"""The commands that run a model on image files: `predict`, `embed` and `search`."""

import argparse
import csv
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from vit_jax.cli.arguments import named_classifier, with_labels
from vit_jax.cli.outputs import Output
from vit_jax.cli.sorting import Sorter
from vit_jax.data.decoding import UnreadableImage
from vit_jax.data.sources.folder import named_images
from vit_jax.data.threads import on_all_cores
from vit_jax.inference.classifier import Classifier, names_classes
from vit_jax.inference.inputs import fitted_file
from vit_jax.inference.search import embed_paths, search
from vit_jax.messages import InputError, as_cell, printable, say
from vit_jax.tasks.multi_label import THRESHOLD

CHUNK = 64  # Images that the model takes at once. The next ones are read meanwhile.


def run_predict(arguments: argparse.Namespace) -> int:
    """A bad file is reported and the others are finished. The status is then 2."""
    model = with_labels(named_classifier(arguments, "predict"), arguments)
    sorter = Sorter.of(model, arguments)
    if model.is_segmenter:
        from vit_jax.cli.segment import predict_masks

        return predict_masks(model, arguments)
    if arguments.out or arguments.overlay:
        raise InputError("--out and --overlay are for a segmenter's masks. For a table, use --csv.")
    top_k, tagged = arguments.top_k, model.metadata.task == "multi_label"
    images = [x for x in named_images(arguments.paths) if not (sorter and sorter.holds(x[0]))]
    table, columns = csv.writer(sys.stdout, lineterminator="\n"), []
    if arguments.csv:  # The header must not wait for an image that can be read.
        blank = np.zeros((1, len(model.class_names)), np.float32)
        columns = [
            "path",
            *(["labels"] if tagged else []),
            *_columns(model.predictions_from(blank, top_k)[0]),
        ]
        columns += ["error", *(["familiarity", "familiar"] if model.familiarity else [])]
        if not all(text.isascii() for text in (*model.class_names, *(path for path, _ in images))):
            sys.stdout.write("\ufeff")  # Without this mark, Excel does not read the file as UTF-8.
        table.writerow(map(as_cell, columns))

    status = 0
    shown = len(model.class_names) if tagged and arguments.csv else top_k
    ranks = len(model.class_names) if sorter else shown
    for path, error, found in _results(model, images, ranks, max(CHUNK, arguments.batch_size)):
        if error:
            status = 2
            say(printable(f"Error: {path}: {error}."))
        elif sorter:
            found |= {"sorted_into": sorter.put(path, found)}
            found |= {name: found[name][:shown] for name in ("labels", "probabilities")}
        if arguments.json:
            print(json.dumps({"path": path} | (found or {"error": error})))
        elif arguments.csv:
            cells = found | _columns(found) | {"path": path, "error": error}
            if tagged and found:
                pairs = zip(found["labels"], found["probabilities"], strict=True)
                cells["labels"] = ";".join(tag for tag, p in pairs if p >= THRESHOLD)
            table.writerow(as_cell(cells.get(name, "")) for name in columns)
        elif names_classes(found):
            note = "" if found.get("familiar", True) else "  (unfamiliar: perhaps none of these)"
            print(printable(path) + note)
            for label, p in zip(found["labels"], found["probabilities"], strict=True):
                print(f"  {p:6.1%}  {printable(label)}")
        elif found:
            print(printable(path))
            for name, value in found.items():
                print(
                    printable(f"  {name}: {f'{value:.6g}' if isinstance(value, float) else value}")
                )
    if sorter:
        say(sorter.summary())
    return status


def _columns(prediction: dict[str, Any]) -> dict[str, Any]:
    if not names_classes(prediction):
        return prediction
    ranked = enumerate(zip(prediction["labels"], prediction["probabilities"], strict=True), 1)
    return {
        name: value
        for rank, (label, p) in ranked
        for name, value in ((f"label_{rank}", label), (f"probability_{rank}", f"{p:.6g}"))
    }


def _results(
    model: Classifier, images: list[tuple[str, str]], top_k: int, chunk_size: int
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each path, with why it could not be read or else its prediction."""

    def read(named: tuple[str, str]) -> tuple[str, np.ndarray | str]:
        try:
            return named[0], named[1] or fitted_file(named[0], model.preprocessing)
        except UnreadableImage as error:
            return named[0], str(error)

    found = on_all_cores(read, images, ahead=chunk_size)
    while chunk := list(itertools.islice(found, chunk_size)):
        pixels = np.array([x for _, x in chunk if not isinstance(x, str)])
        predictions = iter(model.predict_pixels(pixels, top_k))
        for path, result in chunk:
            yield (path, result, {}) if isinstance(result, str) else (path, "", next(predictions))


# The `embed` command.


def run_embed(arguments: argparse.Namespace) -> int:
    """A bad file is reported and the others are written. The status is then 2."""
    output = Output.checked(arguments.out, "embed", ("npz",))
    split, features, problems = embed_paths(named_classifier(arguments, "embed"), arguments.paths)
    for problem in problems:
        say(printable(f"Error: {problem}."))
    output.write_arrays(paths=np.array(split.examples.ids, str), features=features)
    print(f"Wrote {arguments.out}")
    return 2 if problems else 0


# The `search` command.


def run_search(arguments: argparse.Namespace) -> None:
    model = named_classifier(arguments, "search")
    like, text, top_k = arguments.like, arguments.text, arguments.top_k
    for found in search(model, arguments.folder, like=like, text=text, top_k=top_k):
        line = f"{found['score']:6.3f}  {printable(found['path'])}"
        print(json.dumps(found) if arguments.json else line)
