"""Runs the commands and the code of `docs/guides/` as they are written, on small data.

Each guide runs in an empty folder that has the files which its text names. A tiny random ViT stands
in for every model on the hub. `use-a-backbone.md` is run by `pretrained/test_backbone_page.py`.
To keep `.ci/run` short, three of the guides run only in `.ci/long`. Every command is parsed.
"""

import importlib.util
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.pretrained.conftest import hub  # noqa: F401
from tests.pretrained.test_backbone_page import save_narrow_vit_tiny
from tests.support import ROOT, save, scene
from vit_jax.cli.train import parse

pytestmark = pytest.mark.slow

DOCS = ROOT / "docs"
GUIDES = DOCS / "guides"
PAGES = [*GUIDES.glob("*.md"), *DOCS.glob("concepts/*.md"), *DOCS.glob("reference/*.md")]
OTHER_PROGRAMS = ("pip", "curl")

# These overrides make each recipe's run take seconds. They come after the guide's own flags.
QUIET = {"runtime.devices": 1, "runtime.tensorboard": False}
SHORT = QUIET | {"train.steps": 2, "train.batch_size": 8}
NARROW = {"model.depth": 1, "model.width": 16, "model.num_heads": 2}
TINY = SHORT | NARROW
FEW_DIGITS = {"data.source": "digits", "data.image_size": 8, "data.train_limit": 40}
FEW_DIGITS |= {"data.eval_limit": 20, "train.epochs": 1, "train.batch_size": 20}
OVERRIDES = {
    "quickstart": QUIET | NARROW | FEW_DIGITS,
    "mini_vit": QUIET | NARROW | FEW_DIGITS | {"augment.crop_padding": 1},
    "classify": QUIET | {"data.image_size": 28},
    "linear_probe": QUIET,
    "finetune": SHORT | {"data.image_size": 28, "data.source": "with-val", "data.group": "none"},
    "segmentation": SHORT | {"data.image_size": 28},
    "segmentation_finetune": SHORT | {"transfer.freeze_blocks": 3},
    "simclr": TINY | {"stem.channels": "8,8,16", "stem.residual_layers": "0,0,0"},
    "translate_toy": TINY | {"data.train_limit": 200, "data.eval_limit": 4},
    "translate": TINY | {"data.vocab_size": 40},
}


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def command_lines(page):
    return "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()


def arguments_of(line):
    """Returns what a line passes to `main.py`, also if `srun` or `gcloud` starts that."""
    for word in shlex.split(line, comments=True):
        if word.startswith("--command="):
            line = word
    words = shlex.split(line.partition("python main.py")[2], comments=True)
    return [word for word in words if word != "&"]


def without_redirections(words):
    """Returns the other words, and the file that follows each of `<` and `>`."""
    files = {sign: words[words.index(sign) + 1] for sign in "<>" if sign in words}
    first = min((words.index(sign) for sign in files), default=len(words))
    return words[:first], files


def shortened(words):
    """Returns a command with its recipe's overrides. A sweep keeps one seed and two values."""
    words = [",".join(word.split(",")[:2]) if word.startswith("--vary") else word for word in words]
    configs = [word.removeprefix("--config=") for word in words if word.startswith("--config=")]
    if not configs:
        return words
    overrides = OVERRIDES[Path(configs[0]).stem]
    seeds = ["--seeds=1"] if words[0] == "sweep" else []
    return [*words, *seeds, *(f"--config.{key}={value}" for key, value in overrides.items())]


@pytest.fixture
def folder(hub, tmp_path, tmp_path_factory, monkeypatch):  # noqa: F811
    """The reader's working folder. It also takes the place of /tmp and of $HOME."""
    like_dinov2 = save_narrow_vit_tiny(tmp_path_factory.mktemp("backbone"), patch_size=14)
    hub.commit("main", like_dinov2)
    monkeypatch.chdir(tmp_path)
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, name)
    for name in ("cat.jpg", "daisy.jpg", "digit.png", "new-images/one.jpg"):
        save(scene(0, side=32), tmp_path / name)
    return tmp_path


@pytest.fixture
def follow(folder, cli, monkeypatch):
    """Runs every command of a guide, and returns all that they printed."""

    def run(line):
        if line.startswith(OTHER_PROGRAMS):
            return ""
        assert line.startswith("python main.py"), f"The test does not know how to run: {line}"
        line = line.replace("/tmp/", f"{folder}/")
        words, files = without_redirections(arguments_of(line))
        if words[0] in ("serve", "label"):  # These wait for a browser. `tests/app` has one.
            return ""
        if words[-1].endswith(".onnx") and not importlib.util.find_spec("jax2onnx"):
            return ""
        if "<" in files:
            typed = io.TextIOWrapper(io.BytesIO(Path(files["<"]).read_bytes()))
            monkeypatch.setattr("sys.stdin", typed)
        status, output, messages = cli(*shortened(words))
        assert status == 0, f"{line}\n{messages}"
        if ">" in files:
            Path(files[">"]).write_text(output, encoding="utf-8")
        return output + messages

    return lambda name: "".join(map(run, command_lines(GUIDES / f"{name}.md")))


def write_flowers(folder, count, first_seed=1):
    """Writes unrelated images of two classes, which differ in their brightness."""
    for number in range(count):
        pixels = np.asarray(scene(first_seed + number, side=32)) // 2
        name = "daisy" if number % 2 else "tulips"
        image = Image.fromarray(pixels + 127 if name == "daisy" else pixels)
        save(image, folder / name / f"{number}.png")


def results_of(workdir):
    return json.loads((workdir / "results.json").read_text(encoding="utf-8"))


def shown_fields(name):
    """Returns the names of the JSON fields that a guide shows as output."""
    return set(re.findall(r'"(\w+)":', "".join(blocks(GUIDES / f"{name}.md", "json"))))


def test_every_guide_has_a_test():
    tests = " ".join(name for name in globals() if name.startswith("test_"))
    names = [page.stem.replace("-", "_") for page in GUIDES.glob("*.md")]
    assert [name for name in names if name not in tests] == ["use_a_backbone"]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.stem)
def test_every_command_has_valid_flags_and_keys(page, monkeypatch):
    """This includes the commands that cannot run here, such as those for Slurm."""
    monkeypatch.chdir(ROOT)
    for line in command_lines(page):
        if "python main.py" not in line:
            continue
        words, _ = without_redirections(arguments_of(line.replace("$id", "0")))
        arguments = parse(words)
        if "config" in arguments:
            varied = [text.split(",")[0].split("=") for text in getattr(arguments, "vary", [])]
            vit_jax.load_config(arguments.config, arguments.overrides | dict(varied))


def test_run_on_a_cluster_starts_every_host_with_a_coordinator():
    lines = command_lines(GUIDES / "run-on-a-cluster.md")
    launched = [arguments_of(line) for line in lines if line.startswith(("srun", "gcloud"))]
    assert launched
    assert all("--config.runtime.coordinator=auto" in words for words in launched)


def test_train_mini_vit(follow, folder):
    printed = follow("train-mini-vit")
    assert "optimizer.learning_rate = 0.0003" in printed  # The dry run lists the recipe's keys.
    for name in ("vit/curves.png", "inside.html", "report.html"):
        assert (folder / name).is_file()


def test_classify_your_images_and_ship(follow, folder, cli):
    write_flowers(folder / "images", 20)
    write_flowers(folder / "more-images", 10, first_seed=100)
    # Fine-tuning needs either 500 images, or 50 in a val split.
    write_flowers(folder / "with-val/train", 16, first_seed=200)
    write_flowers(folder / "with-val/val", 56, first_seed=300)

    printed = follow("classify-your-images")
    assert shown_fields("classify-your-images") <= results_of(folder / "classifier").keys()
    assert "after fine-tuning, and" in printed
    assert list(folder.glob("sorted/*/one.jpg"))

    follow("ship")
    answer = json.loads(cli("predict", "classifier-export", "daisy.jpg", "--json")[1])
    assert shown_fields("ship") == answer.keys() - {"path"}


def test_label_your_images(follow, folder):
    write_flowers(folder / "drawn", 24)
    (folder / "photos").mkdir()
    for file in folder.glob("drawn/*/*.png"):
        file.rename(folder / "photos" / f"{file.parent.name}-{file.name}")
    with vit_jax.Labelling("photos", "labels.csv") as session:  # The reader does this in the page.
        for name in ("daisy", "tulips"):
            session.add_class(name)
            session.label([n for n, path in enumerate(session.paths) if name in str(path)], name)

    follow("label-your-images")
    assert results_of(folder / "classifier")["val_examples"] == 24


def test_segment(follow, folder):
    for number in range(10):
        image = scene(number, side=32)
        mask = np.uint8(np.asarray(image)[..., 0] > 127)
        save(image, folder / f"streets/train/images/{number}.jpg")
        save(Image.fromarray(mask), folder / f"streets/train/masks/{number}.png")
    (folder / "streets/classes.txt").write_text("sky\nroad\n")

    assert "The training masks hold:" in follow("segment")
    assert (folder / "masks/one.png").is_file()
    assert "val_miou" in results_of(folder / "tuned")


def test_try_an_idea(follow):
    """The model is not edited here. `workdir/test_changed_code.py` tests what an edit does."""
    printed = " ".join(follow("try-an-idea").split())
    (table,) = blocks(GUIDES / "try-an-idea.md", "text")
    assert " ".join(table.split()[:4]) in printed  # The first columns' headings.


def test_the_line_that_try_an_idea_edits_is_in_the_model():
    (diff,) = blocks(GUIDES / "try-an-idea.md", "diff")
    removed = diff.splitlines()[0].removeprefix("-")
    assert removed in (ROOT / "vit_jax/models/attention.py").read_text().splitlines()


@pytest.mark.long
def test_pretrain(follow, folder):
    write_flowers(folder / "flowers", 60)
    for number in range(10):
        save(scene(1000 + number, side=32), folder / f"photos/{number}.png")

    follow("pretrain")
    pretrained = results_of(folder / "simclr")
    assert "val_knn_accuracy" in pretrained
    assert 0 < results_of(folder / "probe")["val_examples"] <= pretrained["val_examples"]


@pytest.mark.long
def test_translate(follow, folder):
    (folder / "multi30k").mkdir()
    for split, numbers in {"train": range(40), "val": (41, 52), "test": (63, 74)}.items():
        for language, word in {"de": "Hunde", "en": "dogs"}.items():
            lines = [f"{number} {word}\n" for number in numbers]
            (folder / f"multi30k/{split}.{language}").write_text("".join(lines))

    assert "BLEU" in follow("translate").upper()
    assert len((folder / "test.out").read_text(encoding="utf-8").splitlines()) == 2


@pytest.mark.long
def test_use_from_python(folder):
    write_flowers(folder / "flowers", 12)
    for number in range(24):
        save(scene(1000 + number, side=32), folder / f"photos/{number}.png")
    program = "".join(blocks(GUIDES / "use-from-python.md", "python"))
    program = program.replace("/tmp/", f"{folder}/")
    program = program.replace('{"train.epochs": 10}', repr(OVERRIDES["quickstart"]))

    names = {}
    exec(program, names)
    assert len(names["rows"]) == 2
    assert (folder / "labels.csv").read_text().count("daisy") == 5
    assert names["state"].step == 1
