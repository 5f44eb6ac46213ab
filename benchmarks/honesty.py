"""Whether the default scores can be believed. Each job takes folders of class folders."""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import vit_jax
from benchmarks import harness

SMALL = {"data.image_size": 112, "runtime.tensorboard": False}


def folders_of(description: str | None) -> list[Path]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folders", type=Path, nargs="+")
    return parser.parse_args().folders


def train(config: str, source: Path, workdir: Path, **keys: Any) -> dict[str, Any]:
    return vit_jax.train(
        vit_jax.load_config(config, SMALL | {"data.source": source} | keys), workdir
    )


def sample_into(folder: Path, files: list[Path], count: int, seed: int) -> list[Path]:
    """Copies equally many images of each class, and gives the copies."""
    random = np.random.default_rng(seed)
    classes = sorted({file.parent for file in files})
    copies = []
    for home in classes:
        (folder / home.name).mkdir(parents=True)
        own = [file for file in files if file.parent == home]
        for file in random.choice(own, count // len(classes), replace=False):
            copies.append(Path(shutil.copy(file, folder / home.name)))
    return copies


def leaks() -> None:
    """A probe on five crops of each of 40 photographs, with random labels, and on real labels.

    python -m benchmarks.honesty leaks PHOTOGRAPHS OTHER_FOLDER...
    """
    folders = folders_of(leaks.__doc__)
    rows = []
    random = np.random.default_rng(0)
    photographs = random.choice(sorted(folders[0].glob("*/*.jpg")), 40, replace=False)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        sources = {}
        for name, sides in {"70% to 90%": (0.7, 0.9), "50% to 70%": (0.5, 0.7)}.items():
            table = ["path,label,patient_id"]
            for index in range(200):
                image = Image.open(photographs[index // 5])
                side = random.uniform(*sides)
                corner = random.uniform(0, 1 - side, 2)
                crop = image.crop((*corner * image.size, *(corner + side) * image.size))
                (home := scratch / name / "ab"[index // 5 % 2]).mkdir(parents=True, exist_ok=True)
                (ImageOps.mirror(crop) if index % 3 else crop).save(home / f"{index}.jpg")
                table.append(f"{home}/{index}.jpg,{home.name},{index // 5}")
            sources[f"crops of {name} of the side"] = scratch / name
        (scratch / "crops.csv").write_text("\n".join(table))
        sources |= {"the second, with a `patient_id`": scratch / "crops.csv"}
        for name, source in (sources | {folder.name: folder for folder in folders}).items():
            runs = {group: scratch / f"{len(rows)} {group}" for group in ("auto", "none")}
            found = [train("linear_probe", source, x, **{"data.group": n}) for n, x in runs.items()]
            scores = vit_jax.load(runs["auto"]).evaluate()
            rows.append(
                [
                    name,
                    scores["examples"],
                    scores["groups"],
                    *(f"{x['val_accuracy']:.1%}" for x in found),
                ]
            )
    harness.print_table(["data", "images", "groups", "accuracy", "with `data.group=none`"], rows)


def small() -> None:
    """A probe's own score on 60 images, beside its accuracy on all the folder's other images.

    python -m benchmarks.honesty small FOLDER
    """
    (folder,) = folders_of(small.__doc__)
    rows = []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as temporary:
            data, probe = (Path(temporary, name) for name in ("data", "probe"))
            sample_into(data, sorted(folder.glob("*/*")), 60, seed)
            train("linear_probe", data, probe)
            own, others = (vit_jax.load(probe).evaluate(source) for source in (None, folder))
        stated = "{:.1%} ({:.1%} to {:.1%})".format(own["accuracy"], *own["accuracy_interval"])
        rows.append([seed, stated, f"{others['accuracy']:.1%}"])
    harness.print_table(["seed", "its own score", "on the other images"], rows)


def found_labels(folder: Path, wrong: set[str]) -> list[int]:
    """Counts the sure findings that are right, all sure ones, then the same with the less sure."""
    found = [each for each in vit_jax.audit(folder) if each["kind"] == "label"]
    lists = [{x["path"] for x in found if x["sure"]}, {x["path"] for x in found}]
    return [count for paths in lists for count in (len(paths & wrong), len(paths))]


def labels() -> None:
    """The audit on five folders of 60 with 8 random wrong labels, and on SigLIP's own labels.

    python -m benchmarks.honesty labels FOLDER...
    """
    rows = []
    siglip = vit_jax.load("hf:google/siglip-base-patch16-224")

    def row(name: str, wrong: int, counts: Any) -> list[object]:
        return [
            name,
            wrong,
            f"{counts[0]} of {counts[1]}",
            f"{counts[2]} of {counts[3]}",
            f"{counts[2] / max(wrong, 1):.2f}",
        ]

    for folder in folders_of(labels.__doc__):
        files = sorted(folder.glob("*/*"))
        counts = []
        names = sorted({file.parent.name for file in files})
        for seed in range(5):
            with tempfile.TemporaryDirectory() as data:
                random = np.random.default_rng(seed)
                wrong = set()
                for file in random.choice(sample_into(Path(data), files, 60, seed), 8, False):
                    other = random.choice([name for name in names if name != file.parent.name])
                    wrong.add(str(file.rename(Path(data, other, file.name))))
                counts.append(found_labels(Path(data), wrong))
        rows.append(row(f"{folder.name}, at random", 40, np.sum(counts, axis=0)))
        with tempfile.TemporaryDirectory() as data:
            copies = sample_into(Path(data), files, 200, 0)
            said = [each.labels[0] for each in siglip.predict(copies, labels=names)]
            pairs = [
                (x, name) for x, name in zip(copies, said, strict=True) if name != x.parent.name
            ]
            wrong = {str(file.rename(Path(data, name, file.name))) for file, name in pairs}
            rows.append(
                row(f"{folder.name}, by SigLIP", len(wrong), found_labels(Path(data), wrong))
            )
    harness.print_table(
        ["labels", "wrong", "sure: right, of listed", "with the less sure", "recall"], rows
    )


if __name__ == "__main__":
    harness.choose(leaks, small, labels)
