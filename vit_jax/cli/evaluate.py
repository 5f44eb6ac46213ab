"""The `evaluate` command."""

import argparse
import json
from typing import Any

from vit_jax.cli.arguments import named_model, table_options_of
from vit_jax.inference import Classifier
from vit_jax.messages import InputError, as_text, printable

MAX_MATRIX_CLASSES = 20


def run_evaluate(arguments: argparse.Namespace) -> None:
    model = named_model(arguments)
    images = isinstance(model, Classifier)
    options: dict[str, Any] = table_options_of(arguments)
    if images and arguments.beam:
        raise InputError("--beam is for translation models. Leave it out.")
    if images:
        options |= {"top_k": arguments.top_k, "skip_unreadable": arguments.skip_unreadable}
    elif unused := sorted(options.keys() - {"same_subjects"}):
        raise InputError(f"--{unused[0].replace('_', '-')} is for tables of images. Leave it out.")
    elif arguments.beam:
        options["beam"] = arguments.beam
    scores = model.evaluate(arguments.data, arguments.split, **options)
    if arguments.json:
        return print(json.dumps(scores))
    if scores.get("trained_on"):
        print("The model was trained on these examples, so this says nothing about new ones.")
    if scores.get("out_of_fold"):
        print("Each image was scored by a head that was trained without it (out of fold).")
    if {"accuracy", "accuracy_interval", "per_class"} <= scores.keys():
        _print_classification(scores)
    elif images:
        print(f"{scores['split']}: {_numbers(scores)}, {scores['examples']:,} examples")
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


def _numbers(scores: dict[str, Any]) -> str:
    shown = [name for name, value in scores.items() if isinstance(value, float)]
    pairs = (f"{name.replace('_', ' ')} {as_text(name, scores[name])}" for name in shown)
    return ", ".join(map(printable, pairs))


def _print_classification(scores: dict[str, Any]) -> None:
    usual = ("accuracy", "top_k_accuracy", "knn_accuracy")
    others = _numbers({name: value for name, value in scores.items() if name not in usual})
    print(
        f"{scores['split']}: accuracy {scores['accuracy']:.2%}, "
        f"top-{scores['top_k']} {scores['top_k_accuracy']:.2%}, "
        f"{others}{', ' if others else ''}{scores['examples']:,} examples"
    )
    low, high = scores["accuracy_interval"]
    counted = (
        f", counting {scores['groups']:,} groups" if scores["groups"] < scores["examples"] else ""
    )
    print(f"The accuracy's 95% interval is {low:.2%} to {high:.2%}{counted}.")
    if "voters" in scores:
        print(f"With no head, each image's nearest among {scores['voters']:,} others vote on it.")
    _print_classes(scores)

    names = [printable(name) for name in scores["per_class"]]
    if len(names) <= MAX_MATRIX_CLASSES:
        width = len(str(max(map(max, scores["confusion"])))) + 2
        print("\nConfusion: a row for each true class, a column for each predicted one")
        print("".join(f"{number:{width}}" for number in range(len(names))))
        for number, (name, row) in enumerate(zip(names, scores["confusion"], strict=True)):
            print("".join(f"{count:{width}}" for count in row) + f"  | {number}: {name}")
    else:
        print("\nThe confusion matrix is too wide to print. It is in the output of --json.")
    _print_mistakes(scores, "Worst mistakes: the true class got the least probability")


def _print_classes(scores: dict[str, Any]) -> None:
    ranked = "mean_average_precision" in scores
    print("\nprecision  recall      F1" + ("      AP" if ranked else "") + "  examples  class")
    for name, row in scores["per_class"].items():
        cells = f"{row['precision']:9.1%} {row['recall']:7.1%} {row['f1']:7.1%}"
        cells += f" {row['average_precision']:7.1%}" if ranked else ""
        print(f"{cells} {row['examples']:9,}  {printable(name)}")


def _print_masks(scores: dict[str, Any]) -> None:
    print("\n    IoU       pixels  class")
    for name, row in scores["per_class"].items():
        print(f"{row['iou']:7.1%} {row['pixels']:12,}  {printable(name)}")
    print("\nWorst images, by their own mIoU")
    for worst in scores["worst_images"][:10]:
        print(f"{worst['miou']:7.1%}  {printable(worst['path'])}")


def _print_mistakes(scores: dict[str, Any], title: str) -> None:
    if scores["worst_mistakes"]:
        print(f"\n{title}")
    for wrong in scores["worst_mistakes"][:10]:
        guess = f"{wrong['predicted'] or 'no tag'} ({wrong['probability']:.1%})"
        print(printable(f"  {wrong['path']}: {wrong['label'] or 'no tag'}, taken for {guess}"))
