"""The `evaluate` command."""

import argparse
import json
from typing import Any

from vit_jax.cli.arguments import named_model, table_options_of
from vit_jax.inference import Classifier
from vit_jax.messages import InputError, as_text, note_on_accuracy, printable

MAX_MATRIX_CLASSES = 20


def run_evaluate(arguments: argparse.Namespace) -> None:
    model = named_model(arguments)
    reads_images = isinstance(model, Classifier)
    scores = model.evaluate(arguments.data, arguments.split, **_options(arguments, reads_images))
    if arguments.json:
        print(json.dumps(scores))
        return
    if scores.get("trained_on"):
        print("The model was trained on these examples, so this score says nothing about new ones.")
    if scores.get("out_of_fold"):
        print("Each image was scored by a head that was trained without it (out of fold).")
    if {"accuracy", "accuracy_interval", "per_class"} <= scores.keys():
        _print_classification(scores)
    elif reads_images:
        print(f"{scores['split']}: {', '.join(_named_scores(scores))}, {_examples(scores)}")
        if "worst_images" in scores:
            _print_masks(scores)
        if {"mean_average_precision", "per_class"} <= scores.keys():
            _print_classes(scores)
            _print_mistakes(scores, "Worst mistakes: the surest wrong yes or no")
    else:
        print(
            "{split}: BLEU {bleu:.2f} (lower-cased: {bleu_lowercase:.2f}), chrF {chrf:.2f}, exact "
            "match {exact_match:.1%}, {examples:,} sentences\n{signature}".format(**scores)
        )


def _options(arguments: argparse.Namespace, reads_images: bool) -> dict[str, Any]:
    """Returns the keywords for `model.evaluate`, and refuses flags for another kind of model."""
    options: dict[str, Any] = table_options_of(arguments)
    if reads_images:
        if arguments.beam:
            raise InputError("--beam is for translation models. Leave it out.")
        return options | {"top_k": arguments.top_k, "skip_unreadable": arguments.skip_unreadable}
    unused = sorted(options.keys() - {"same_subjects"})
    if unused:
        raise InputError(f"--{unused[0].replace('_', '-')} is for tables of images. Leave it out.")
    if arguments.beam:
        options["beam"] = arguments.beam
    return options


def _named_scores(scores: dict[str, Any], but: tuple[str, ...] = ()) -> list[str]:
    """Returns each score as its name and its value. Counts and details are not scores."""
    return [
        printable(f"{name.replace('_', ' ')} {as_text(name, value)}")
        for name, value in scores.items()
        if isinstance(value, float) and name not in but
    ]


def _examples(scores: dict[str, Any]) -> str:
    return f"{scores['examples']:,} examples"


def _print_classification(scores: dict[str, Any]) -> None:
    headline = [
        f"accuracy {scores['accuracy']:.2%}",
        f"top-{scores['top_k']} {scores['top_k_accuracy']:.2%}",
        *_named_scores(scores, but=("accuracy", "top_k_accuracy", "knn_accuracy")),
        _examples(scores),
    ]
    print(f"{scores['split']}: {', '.join(headline)}")
    low, high = scores["accuracy_interval"]
    has_groups = scores["groups"] < scores["examples"]
    counted = f", counting {scores['groups']:,} groups" if has_groups else ""
    print(f"The accuracy's 95% interval is {low:.2%} to {high:.2%}{counted}.")
    if note := note_on_accuracy(scores):
        print(note)
    if "voters" in scores:
        print(
            "The model has no head, so each image is classified by its nearest neighbours among "
            f"{scores['voters']:,} others (k-NN)."
        )
    _print_classes(scores)
    _print_confusion(scores)
    _print_mistakes(scores, "Worst mistakes: the true class got the least probability")


def _print_confusion(scores: dict[str, Any]) -> None:
    names = [printable(name) for name in scores["per_class"]]
    if len(names) > MAX_MATRIX_CLASSES:
        print("\nThe confusion matrix is too wide to print. It is in the output of --json.")
        return
    largest = max(max(row) for row in scores["confusion"])
    width = len(str(largest)) + 2
    print("\nConfusion: a row for each true class, a column for each predicted one")
    print("".join(f"{number:{width}}" for number in range(len(names))))
    for number, (name, row) in enumerate(zip(names, scores["confusion"], strict=True)):
        counts = "".join(f"{count:{width}}" for count in row)
        print(f"{counts}  | {number}: {name}")


def _print_classes(scores: dict[str, Any]) -> None:
    has_tags = "mean_average_precision" in scores
    average_precision = "      AP" if has_tags else ""
    print(f"\nprecision  recall      F1{average_precision}  examples  class")
    for name, row in scores["per_class"].items():
        cells = f"{row['precision']:9.1%} {row['recall']:7.1%} {row['f1']:7.1%}"
        if has_tags:
            cells += f" {row['average_precision']:7.1%}"
        print(f"{cells} {row['examples']:9,}  {printable(name)}")


def _print_masks(scores: dict[str, Any]) -> None:
    print("\n    IoU       pixels  in images  missed in  falsely found in  class")
    for name, row in scores["per_class"].items():
        images = f"{row['images']:10,} {row['missed']:10,} {row['falsely_found']:17,}"
        print(f"{row['iou']:7.1%} {row['pixels']:12,} {images}  {printable(name)}")
    print("\nWorst images, by their own mIoU")
    for worst in scores["worst_images"][:10]:
        print(f"{worst['miou']:7.1%}  {printable(worst['path'])}")


def _print_mistakes(scores: dict[str, Any], title: str) -> None:
    if scores["worst_mistakes"]:
        print(f"\n{title}")
    for wrong in scores["worst_mistakes"][:10]:
        guess = f"{wrong['predicted'] or 'no tag'} ({wrong['probability']:.1%})"
        print(printable(f"  {wrong['path']}: {wrong['label'] or 'no tag'}, taken for {guess}"))
