"""The `evaluate` command."""

import argparse
import json
from typing import Any

from vit_jax.inference import Classifier, load
from vit_jax.messages import printable

MAX_MATRIX_CLASSES = 20


def run(arguments: argparse.Namespace) -> None:
    model = load(arguments.model)
    images = isinstance(model, Classifier)
    options = {"top_k": arguments.top_k, "skip_unreadable": arguments.skip_unreadable}
    scores = model.evaluate(arguments.data, arguments.split, **(options if images else {}))
    if arguments.json:
        print(json.dumps(scores))
    elif images:
        _print_classification(scores)
    else:
        print(
            "{split}: BLEU {bleu:.2f} (lower-cased: {bleu_lowercase:.2f}), chrF {chrf:.2f}, exact "
            "match {exact_match:.1%}, {examples:,} sentences\n{signature}".format(**scores)
        )


def _print_classification(scores: dict[str, Any]) -> None:
    print(
        f"{scores['split']}: accuracy {scores['accuracy']:.2%}, "
        f"top-{scores['top_k']} {scores['top_k_accuracy']:.2%}, "
        f"loss {scores['loss']:.4f}, {scores['examples']:,} examples\n"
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
