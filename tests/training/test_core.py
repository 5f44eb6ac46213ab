"""The core is what the user's command imports. These tests keep it small, and free of features."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.test_tfds import host  # noqa: F401
from tests.support import ROOT, assert_equal, tiny_config
from vit_jax import registry
from vit_jax.config.builders import build_task
from vit_jax.data.sources import open_packaged
from vit_jax.training.dataset import load_dataset

# The target is 8,000 lines (docs/results/reliability.md). Until it is met, this may only go down.
MAX_LINES = 9_400
MAX_LINES_THAT_NAME_A_FEATURE = 50
FEATURE_WORDS = re.compile(r"probe|teacher|\bfolds?\b|_fold\b|lora|segment|translat", re.IGNORECASE)
FEATURES = ("datasets", "pretraining", "segmentation", "transfer", "translation")

LIST_IMPORTS = """
import json, sys
from vit_jax.cli import main
assert main(sys.argv[2:]) == 0
files = [x.__file__ for name, x in sys.modules.items() if name.partition(".")[0] == "vit_jax"]
with open(sys.argv[1], "w") as out:
    json.dump(files, out)
"""


@pytest.mark.slow
def test_the_users_command_imports_only_a_small_core(host, tmp_path):  # noqa: F811
    open_packaged("tfds:cifar10")  # Prepares a stand-in for CIFAR-10, from a loopback server.
    listing = tmp_path / "imports.json"
    flags = [
        "--config=configs/mini_vit.py",
        f"--workdir={tmp_path / 'run'}",
        "--config.train.steps=2",
        "--config.train.batch_size=2",
    ]
    subprocess.run([sys.executable, "-c", LIST_IMPORTS, listing, *flags], cwd=ROOT, check=True)
    files = [Path(name) for name in json.loads(listing.read_text())]
    lines = [line for file in files for line in file.read_text(encoding="utf-8").splitlines()]

    assert ROOT / "vit_jax/training/step.py" in files
    assert len(lines) <= MAX_LINES
    assert sum(bool(FEATURE_WORDS.search(line)) for line in lines) <= MAX_LINES_THAT_NAME_A_FEATURE
    # A config has every key, so the features' tables of keys are read, and nothing else of theirs.
    of_features = {file.name for file in files if file.parent.name in FEATURES}
    assert of_features == {"__init__.py", "keys.py"}


def registered_names():
    tables = [table for name, table in vars(registry).items() if name.isupper()]
    values = [x for table in tables for x in (table.values() if type(table) is dict else [table])]
    names = [x[1] if isinstance(x, tuple) else x for x in values]
    return sorted({name for name in names if isinstance(name, str) and ":" in name})


@pytest.mark.parametrize("name", registered_names())
def test_every_registered_name_exists(name):
    assert callable(registry.find(name))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"data.val_fraction": 0.2, "data.split_seed": 3},
        {"data.train_limit": 50, "data.eval_limit": 20, "data.score_test": False},
    ],
)
def test_the_core_splits_a_packaged_dataset_as_the_general_reader_does(keys):
    config = tiny_config("digits", keys)
    by_core = load_dataset(config, build_task(config), None, None)
    in_general = registry.find(registry.ANY_DATA)(config, build_task(config), None, None)
    assert type(by_core) is not type(in_general)
    assert by_core.fingerprints == in_general.fingerprints
    assert by_core.preprocessing == in_general.preprocessing
    assert_equal(
        {name: list(split.examples.ids) for name, split in by_core.splits.items()},
        {name: list(split.examples.ids) for name, split in in_general.splits.items()},
    )
