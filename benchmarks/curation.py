"""How well the audit finds planted faults, and a probe knows what it never saw."""

import argparse
import collections
import csv
import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import vit_jax
from benchmarks import harness
from benchmarks.honesty import sample_into
from vit_jax.data.sampling import sample
from vit_jax.datasets.sources import open_source
from vit_jax.inference import Classifier
from vit_jax.inference.loader import LoadOptions
from vit_jax.labelling.judge import judge_of


def write_sample(split: str, count: int, seed: int, folder: Path) -> list[Path]:
    source = open_source("tfds:cifar10")
    files = []
    examples = source[split]
    for row in sample(examples.labels, count, seed):
        files.append(folder / examples.class_names[examples.labels[row]] / f"{row}.png")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        examples.read(examples.ids[row]).save(files[-1])
    return files


def audit() -> None:
    """The audit at its defaults, on 2,000 of CIFAR-10 with 160 changed labels and 100 copies.

    python -m benchmarks.curation audit [--split=train] [--seed=0]

    A copy has a side of 24 to 96 pixels, and a JPEG quality of 60 to 95.
    """
    parser = argparse.ArgumentParser(description=audit.__doc__)
    parser.add_argument("--split", default="train")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random = np.random.default_rng(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        files = write_sample(args.split, 2000, args.seed, Path(scratch))
        files = random.permutation(files)
        classes = sorted(Path(scratch).iterdir())
        changed = {}
        pairs = set()
        for file in files[:160]:
            other = random.choice([x for x in classes if x != file.parent])
            changed[str(file.rename(other / file.name))] = file.parent.name
        for file in files[160:260]:
            image = Image.open(file).resize([int(random.choice([24, 28, 48, 64, 96]))] * 2)
            image.save(copy := file.with_suffix(".jpg"), quality=int(random.integers(60, 96)))
            pairs.add(frozenset(map(str, (file, copy))))
        found = vit_jax.audit(scratch)
    listed = {x["path"] for x in found if x["kind"] == "label"}
    doubted = {x["path"]: x["suggestion"] for x in found if x.get("sure")}
    twins = {frozenset((x["path"], x["same_as"])) for x in found if x["kind"] == "duplicate"}
    hits = doubted.keys() & changed.keys()
    figures = {
        "changed labels: precision": f"{len(hits) / len(doubted):.3f}",
        "changed labels: recall": f"{len(hits) / len(changed):.3f}",
        "of those found, with the right suggestion": sum(doubted[x] == changed[x] for x in hits),
        "with the less sure: precision": f"{len(listed & changed.keys()) / len(listed):.3f}",
        "with the less sure: recall": f"{len(listed & changed.keys()) / len(changed):.3f}",
        "copies found, of 100": len(twins & pairs),
        "other pairs called copies": len(twins - pairs),
        "images called outliers": sum(x["kind"] == "outlier" for x in found),
    }
    harness.print_table(["", f"{args.split}, seed {args.seed}"], figures.items())


def outliers() -> None:
    """The audit on small folders of classes, with a few other photographs among their images.

    python -m benchmarks.curation outliers FOLDER_OF_CLASSES OTHER_PHOTOGRAPHS [--seeds=10]
    """
    parser = argparse.ArgumentParser(description=outliers.__doc__)
    parser.add_argument("classes", type=Path)
    parser.add_argument("others", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    files = sorted(args.classes.glob("*/*"))
    others = sorted(args.others.iterdir())
    model = judge_of(None)
    rows = []
    for size, planted in ((30, 2), (60, 5), (60, 10), (200, 5)):
        hits = 0
        listed = 0
        for seed in range(args.seeds):
            random = np.random.default_rng(seed)
            with tempfile.TemporaryDirectory() as scratch:
                homes = sorted({x.parent for x in sample_into(Path(scratch), files, size, seed)})
                chosen = random.choice(others, planted, replace=False)
                paths = {str(shutil.copy(file, random.choice(homes))) for file in chosen}
                found = {x["path"] for x in vit_jax.audit(scratch, model) if x["kind"] == "outlier"}
            hits += len(found & paths)
            listed += len(found)
        recall = hits / (planted * args.seeds)
        rows.append([size, planted, f"{recall:.2f}", f"{(listed - hits) / args.seeds:.1f}"])
    harness.print_table(["images", "others", "recall", "own images listed, per folder"], rows)


def familiarity() -> None:
    """`linear_probe` on 1,000 images of five classes, shown 2,000 of all ten.

    python -m benchmarks.curation familiarity [--split=test] [--known=CLASS,CLASS,...]
    """
    parser = argparse.ArgumentParser(description=familiarity.__doc__)
    parser.add_argument("--split", default="test")
    parser.add_argument("--known", default="airplane,automobile,bird,cat,deer")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for file in write_sample("train", 2000, 0, Path(scratch, "all")):
            if file.parent.name in args.known.split(","):
                (folder := Path(scratch, "known", file.parent.name)).mkdir(
                    parents=True, exist_ok=True
                )
                file.rename(folder / file.name)
        keys = {"data.source": f"{scratch}/known", "data.val_fraction": 0.1, "data.group": "none"}
        harness.train("linear_probe", keys, Path(scratch, "run"))
        files = write_sample(args.split, 2000, 1, Path(scratch, "shown"))
        found = vit_jax.load(Path(scratch, "run")).predict(files)
    known = np.array([file.parent.name in args.known.split(",") for file in files])
    accepted = np.array([x.familiar for x in found])
    figures = {
        "AUROC of the familiarity": roc_auc_score(known, [x.familiarity for x in found]),
        "AUROC of the top probability": roc_auc_score(known, [x.probabilities[0] for x in found]),
        "accepted, of the five classes": accepted[known].mean(),
        "accepted, of the others": accepted[~known].mean(),
    }
    harness.print_table(["", args.split], [(name, f"{x:.3f}") for name, x in figures.items()])


def precision() -> None:
    """The audit's findings and `label`'s suggestions, with features in float32 and in bfloat16.

    python -m benchmarks.curation precision FOLDER_OF_CLASSES

    Each of five seeds changes a tenth of the labels for the audit. For `label`, each seed labels
    100 random images, and the suggestions for the others are scored. The last row crops each image
    to its middle, where the default squashes the whole image.
    """
    files = sorted(Path(sys.argv[1]).absolute().glob("*/*"))
    truth = np.array([file.parent.name for file in files])
    classes = np.unique(truth)
    rows = []
    for name, resize in (("float32", "squash"), ("bfloat16", "squash"), ("bfloat16", "crop")):
        model = judge_of(None, LoadOptions(precision=name))
        model.preprocessing = dataclasses.replace(model.preprocessing, resize=resize)
        counts = collections.Counter[str]()
        accuracies = []
        for seed in range(5):
            random = np.random.default_rng(seed)
            order = random.permutation(len(files))
            labels = truth.copy()
            for row in order[: len(files) // 10]:
                labels[row] = random.choice(classes[classes != truth[row]])
            is_changed = dict(zip(map(str, files), labels != truth, strict=True))
            with tempfile.TemporaryDirectory() as scratch:
                table = Path(scratch, "labels.csv")
                with open(table, "w", newline="", encoding="utf-8") as out:
                    csv.writer(out).writerows([("path", "label"), *zip(files, labels, strict=True)])
                for finding in vit_jax.audit(table, model):
                    counts[finding["kind"]] += 1
                    counts["right"] += finding["kind"] == "label" and is_changed[finding["path"]]
            accuracies.append(suggestions_accuracy(sys.argv[1], model, seed))
        found = f"{counts['right']} of {5 * (len(files) // 10)}"
        others = [counts["label"] - counts["right"], counts["duplicate"], counts["outlier"]]
        rows.append([f"{name}, {resize}", found, *others, f"{np.mean(accuracies):.2%}"])
    header = ["features", "changed labels found", "other labels doubted", "copies", "outliers"]
    harness.print_table([*header, "right suggestions"], rows)


def suggestions_accuracy(folder: str, model: Classifier, seed: int) -> float:
    with vit_jax.Labelling(folder, model=model, label_column="none") as session:
        list(session.compute_features())
        truth = np.array([Path(path).parent.name for path in session.paths])
        labelled, others = np.split(np.random.default_rng(seed).permutation(len(truth)), [100])
        for name in np.unique(truth):
            session.add_class(name)
            session.label(labelled[truth[labelled] == name].tolist(), name)
        suggestions = [image["suggestion"] for image in session.images(others.tolist())]
    return float(np.mean(suggestions == truth[others]))


if __name__ == "__main__":
    harness.choose(audit, outliers, familiarity, precision)
