"""The `evaluate` command."""

import argparse
import json
from typing import Any

from vit_jax.cli.models import named_model
from vit_jax.inference import Classifier
from vit_jax.messages import InputError, as_text, printable

MAX_MATRIX_CLASSES = 20


def run(arguments: argparse.Namespace) -> None:
    model = named_model(arguments)
    images = isinstance(model, Classifier)
    options = {"top_k": arguments.top_k, "skip_unreadable": arguments.skip_unreadable}
    if images and arguments.beam:
        raise InputError("--beam is for translation models. Leave it out.")
    if not images:
        options = {"beam": arguments.beam} if arguments.beam else {}
    scores = model.evaluate(arguments.data, arguments.split, **options)
    if arguments.json:
        print(json.dumps(scores))
    elif {"accuracy", "loss", "per_class"} <= scores.keys():
        _print_classification(scores)
    elif images:
        print(f"{scores['split']}: {_numbers(scores)}, {scores['examples']:,} examples")
    else:
        print(
            "{split}: BLEU {bleu:.2f} (lower-cased: {bleu_lowercase:.2f}), chrF {chrf:.2f}, exact "
            "match {exact_match:.1%}, {examples:,} sentences\n{signature}".format(**scores)
        )


def _numbers(scores: dict[str, Any]) -> str:
    shown = [name for name, value in scores.items() if isinstance(value, float)]
    return ", ".join(printable(f"{name} {as_text(name, scores[name])}") for name in shown)


def _print_classification(scores: dict[str, Any]) -> None:
    usual = ("accuracy", "top_k_accuracy", "loss")
    others = _numbers({name: value for name, value in scores.items() if name not in usual})
    print(
        f"{scores['split']}: accuracy {scores['accuracy']:.2%}, "
        f"top-{scores['top_k']} {scores['top_k_accuracy']:.2%}, "
        f"loss {scores['loss']:.4f}, {others}{', ' * bool(others)}{scores['examples']:,} examples\n"
    )
    names = [printable(name) for name in scores["per_class"]]
    print("precision  recall      F1  examples  class")
    for name, row in zip(names, scores["per_class"].values(), strict=True):
        shares = f"{row['precision']:9.1%} {row['recall']:7.1%} {row['f1']:7.1%}"
        print(f"{shares} {row['examples']:9,}  {name}")

    if len(names) <= MAX_MATRIX_CLASSES:
        width = len(str(max(map(max, scores["confusion"])))) + 2
        print("\nConfusion: a row for each true class, a column for each predicted one")
        print("".join(f"{number:{width}}" for number in range(len(names))))
        for number, (name, row) in enumerate(zip(names, scores["confusion"], strict=True)):
            print("".join(f"{count:{width}}" for count in row) + f"  | {number}: {name}")
    else:
        print("\nThe confusion matrix is too wide to print. It is in the output of --json.")

    if scores["worst_mistakes"]:
        print("\nWorst mistakes: the true class got the least probability")
    for wrong in scores["worst_mistakes"][:10]:
        guess = f"{wrong['predicted']} ({wrong['probability']:.1%})"
        print(printable(f"  {wrong['path']}: {wrong['label']}, taken for {guess}"))
