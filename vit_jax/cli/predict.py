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
from vit_jax.data.threads import on_all_cores
from vit_jax.datasets.sources.folder import named_images
from vit_jax.inference.classifier import Classifier, names_classes
from vit_jax.inference.inputs import fitted_file
from vit_jax.inference.search import embed_paths, search
from vit_jax.messages import InputError, UnreadableImage, printable, say
from vit_jax.tasks.multi_label import THRESHOLD
from vit_jax.text_files import as_cell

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
    images = [x for x in named_images(arguments.paths) if not (sorter and sorter.holds(x[0]))]
    table = _Table(model, arguments.top_k) if arguments.csv else None
    if table:
        table.print_header([path for path, _ in images])

    # Sorting needs every class's probability, and so does a table's column of tags.
    classes = len(model.class_names)
    shown = classes if table and table.has_tags else arguments.top_k
    computed = classes if sorter else shown
    status = 0
    for path, error, found in _results(model, images, computed, max(CHUNK, arguments.batch_size)):
        if error:
            status = 2
            say(printable(f"Error: {path}: {error}."))
        elif sorter:
            found |= {"sorted_into": sorter.put(path, found)}
            found |= {name: found[name][:shown] for name in ("labels", "probabilities")}
        if arguments.json:
            print(json.dumps({"path": path} | (found or {"error": error})))
        elif table:
            table.print_row(path, error, found)
        elif found:
            _print_prediction(path, found)
    if sorter:
        say(sorter.summary())
    return status


def _print_prediction(path: str, found: dict[str, Any]) -> None:
    if names_classes(found):
        note = "" if found.get("familiar", True) else "  (unfamiliar: perhaps none of these)"
        print(printable(path) + note)
        for label, probability in zip(found["labels"], found["probabilities"], strict=True):
            print(f"  {probability:6.1%}  {printable(label)}")
        return
    print(printable(path))
    for name, value in found.items():
        text = f"{value:.6g}" if isinstance(value, float) else value
        print(printable(f"  {name}: {text}"))


class _Table:
    """The output of --csv."""

    def __init__(self, model: Classifier, top_k: int) -> None:
        self.class_names = model.class_names
        self.has_tags = model.metadata.task == "multi_label"
        self.writer = csv.writer(sys.stdout, lineterminator="\n")
        # A blank prediction names the columns, since there may be no image that can be read.
        blank = np.zeros((1, len(model.class_names)), np.float32)
        self.columns = ["path", "labels"] if self.has_tags else ["path"]
        self.columns += [*_columns(model.predictions_from(blank, top_k)[0]), "error"]
        if model.familiarity:
            self.columns += ["familiarity", "familiar"]

    def print_header(self, paths: list[str]) -> None:
        if not all(text.isascii() for text in (*self.class_names, *paths)):
            sys.stdout.write("\ufeff")  # Without this mark, Excel does not read the file as UTF-8.
        self.writer.writerow(map(as_cell, self.columns))

    def print_row(self, path: str, error: str, found: dict[str, Any]) -> None:
        cells = found | _columns(found) | {"path": path, "error": error}
        if self.has_tags and found:
            pairs = zip(found["labels"], found["probabilities"], strict=True)
            cells["labels"] = ";".join(
                tag for tag, probability in pairs if probability >= THRESHOLD
            )
        self.writer.writerow(as_cell(cells.get(name, "")) for name in self.columns)


def _columns(prediction: dict[str, Any]) -> dict[str, Any]:
    """Flattens a prediction into columns: label_1, probability_1, label_2 and so on."""
    if not names_classes(prediction):
        return prediction
    columns = {}
    pairs = zip(prediction["labels"], prediction["probabilities"], strict=True)
    for rank, (label, probability) in enumerate(pairs, start=1):
        columns[f"label_{rank}"] = label
        columns[f"probability_{rank}"] = f"{probability:.6g}"
    return columns


def _results(
    model: Classifier, images: list[tuple[str, str]], top_k: int, chunk_size: int
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields each image's path, error and prediction. One of the last two is empty."""

    def read(named: tuple[str, str]) -> tuple[str, np.ndarray | str]:
        """Returns the path with its pixels, or with the reason why there are none."""
        path, known_problem = named
        try:
            return path, known_problem or fitted_file(path, model.preprocessing)
        except UnreadableImage as error:
            return path, str(error)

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
    matches = search(
        model,
        arguments.folder,
        like=arguments.like,
        text=arguments.text,
        top_k=arguments.top_k,
        skip_unreadable=arguments.skip_unreadable,
    )
    for found in matches:
        line = f"{found['score']:6.3f}  {printable(found['path'])}"
        print(json.dumps(found) if arguments.json else line)
