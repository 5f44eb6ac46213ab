import csv
import dataclasses
import json

import numpy as np
import pytest
from scipy import stats

import vit_jax
from tests.support import ROOT, tiny_config
from vit_jax.models import ViT
from vit_jax.sweeps.intervals import best_of_interval, seeds_needed, verdict, welch_interval
from vit_jax.viz.figures import frontier
from vit_jax.workdir.code import package_hashes
from vit_jax.workdir.metadata import Metadata

STORED = Metadata.read(ROOT / "tests/fixtures/format_1/workdir")


def runs(folder, scores, changes=None, **fields):
    """A record for each score, with no weights. None is a run that diverged."""
    made = []
    for seed, score in enumerate(scores):
        (run := folder / f"{len(list(folder.iterdir())):02}").mkdir()
        config = STORED.config | (changes or {}) | {"seed": seed}
        dataclasses.replace(STORED, config=config, **fields).write(run)
        results = {"val_accuracy": score, "test_accuracy": 0.0, "val_loss": score, "tflop": 2.0}
        (run / ("diverged.json" if score is None else "results.json")).write_text(
            json.dumps(results)
        )
        made.append(run)
    return made


SCORES_BY_RATE = {
    0.1: [0.50, 0.52, 0.51],
    0.2: [0.50, 0.53],
    0.4: [0.70, 0.74, 0.71],
    0.05: [0.3, 0.31],
}


@pytest.fixture(scope="module")
def four_rates(tmp_path_factory):
    """The folders of four groups of runs, the baseline first."""
    folder = tmp_path_factory.mktemp("rates")
    for rate, scores in SCORES_BY_RATE.items():
        runs(folder, scores, {"optimizer.learning_rate": rate, "runtime.devices": int(rate * 20)})
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def rows(four_rates):
    return vit_jax.compare(*four_rates)


def test_groups_are_told_apart_by_the_keys_that_change_a_result(rows):
    expected = [{"optimizer.learning_rate": rate} for rate in SCORES_BY_RATE]
    assert [row["settings"] for row in rows] == expected


def test_each_group_gets_a_verdict_against_the_first(rows):
    assert [row["verdict"] for row in rows] == ["baseline", "unclear", "better", "worse"]


def test_a_rows_interval_is_welchs(rows):
    welch = stats.ttest_ind(SCORES_BY_RATE[0.4], SCORES_BY_RATE[0.1], equal_var=False)
    assert rows[2]["interval"] == pytest.approx(list(welch.confidence_interval()))


def test_a_row_sums_up_its_runs(rows):
    summary = [rows[0][key] for key in ("runs", "mean", "std", "tflop")]
    assert summary == pytest.approx([3, 0.51, 0.01, 2])


def test_json_has_the_rows_on_stdout_and_the_notes_on_stderr(cli, four_rates, rows):
    status, out, err = cli("compare", *four_rates, "--json")
    assert (status, [json.loads(line) for line in out.splitlines()]) == (0, rows)
    assert "chance alone" in err
    assert "0.4, is at the edge" in err


def test_the_table_shows_accuracies_as_percentages(cli, four_rates):
    assert "71.67% ± 2.08% 2 +20.67" in " ".join(cli("compare", *four_rates)[1].split())


def test_a_higher_loss_is_worse(four_rates):
    assert vit_jax.compare(*four_rates, metric="loss")[2]["verdict"] == "worse"


@pytest.mark.parametrize(
    ("scores", "fields", "note"),
    [
        ([0.9], {}, "One seed gives no verdict"),
        ([0.9, 0.91, None], {}, "1 run(s) diverged"),
        ([0.9, 0.91], {"inputs": {"val data": "other"}}, "scored on different data"),
    ],
)
def test_a_doubtful_lead_gets_no_verdict(tmp_path, capsys, scores, fields, note):
    folders = runs(tmp_path, [0.5, 0.51]) + runs(tmp_path, scores, {"train.epochs": 9}, **fields)
    assert vit_jax.compare(*folders)[1]["verdict"] == "unclear"
    assert note in capsys.readouterr().err


def test_runs_of_other_code_are_another_group(tmp_path):
    for version, scores in (("old", [0.5, 0.51]), ("new", [0.6, 0.61])):
        runs(
            tmp_path, scores, code=[{"source": version, "files": {"a.py": version, "b.py": "same"}}]
        )
    _, edited = vit_jax.compare(tmp_path)
    assert (edited["settings"], edited["code"], edited["verdict"]) == ({}, ["a.py"], "better")


@pytest.mark.parametrize(("seeds", "spread"), [((5, 5), 1), ((3, 6), 2)])
@pytest.mark.slow
def test_equal_arms_are_called_different_one_time_in_twenty(seeds, spread):
    random = np.random.default_rng(0)
    arms = (
        [random.normal(0, s, n) for s, n in zip((1, spread), seeds, strict=True)]
        for _ in range(2000)
    )
    wrong = np.mean([verdict(welch_interval(*pair), True) != "unclear" for pair in arms])
    assert 0.035 < wrong < 0.065


RATE = "optimizer.learning_rate"


def two_arms(folder):
    """The first arm is mistuned at its first rate, and the second is at its best at its last."""
    means = {("relu", 0.1): 0.3, ("relu", 0.2): 0.7, ("relu", 0.4): 0.6}
    means |= {("=x_1&", 0.1): 0.4, ("=x_1&", 0.2): 0.5, ("=x_1&", 0.4): 0.705}
    for (name, rate), mean in means.items():
        runs(folder, [mean - 0.01, mean, mean + 0.01], {"model.activation": name, RATE: rate})


def test_each_arm_is_compared_at_its_best(cli, tmp_path):
    two_arms(tmp_path)
    assert vit_jax.compare(tmp_path)[-1]["verdict"] == "better"
    first, second = vit_jax.compare(tmp_path, best_of=RATE)
    assert [row["settings"][RATE] for row in (first, second)] == [0.2, 0.4]
    assert (first["edges"], second["edges"]) == ({}, {RATE: "larger"})
    assert (second["verdict"], second["difference"]) == ("unclear", pytest.approx(0.005))
    plain = stats.ttest_ind(second["values"], first["values"], equal_var=False)
    assert second["interval"] == pytest.approx(list(plain.confidence_interval(1 - 0.05 / 3)))
    out = " ".join(cli("compare", tmp_path, f"--best-of={RATE}")[1].split())
    assert "best of 3, at the edge" in out
    assert f"unclear about {second['more_seeds']}" in out
    lowest = vit_jax.compare(tmp_path, metric="loss", best_of=[RATE])
    assert [(row["mean"], row["verdict"]) for row in lowest] == [
        (pytest.approx(0.3), "baseline"),
        (pytest.approx(0.4), "worse"),
    ]
    with pytest.raises(vit_jax.InputError, match="would choose by test_accuracy"):
        vit_jax.compare(tmp_path, metric="test_accuracy", best_of=RATE)
    with pytest.raises(vit_jax.InputError, match=r"(?s)not a setting.*learning_rate"):
        vit_jax.compare(tmp_path, best_of="optimizer.lr")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arm", "baseline"), [([0] * 6, [0]), ([0] * 3, [0] * 3), ([0, -9, -9], [0] * 3)]
)
def test_trying_more_settings_wins_no_verdict(arm, baseline):
    random, wrong, naive = np.random.default_rng(0), [], []
    for _ in range(300):
        ours, theirs = ([random.normal(mean, 1, 5) for mean in x] for x in (arm, baseline))
        wrong.append(verdict(best_of_interval(ours, theirs, True), True) != "unclear")
        best = (max(each, key=np.mean) for each in (ours, theirs))
        naive.append(verdict(welch_interval(*best), True) != "unclear")
    assert np.mean(wrong) <= 0.05
    assert len(baseline) > 1 or np.mean(naive) > 0.05


def test_so_many_seeds_would_find_the_difference_four_times_in_five():
    seeds = seeds_needed([0, 1, 2], [-2, 0, 2])
    ours, theirs = np.random.default_rng(0).normal(size=(2, 4000, seeds))
    found = stats.ttest_ind(1 + ours, 2 * theirs, axis=1, equal_var=False).pvalue < 0.05
    assert 0.77 < found.mean() < 0.84
    assert seeds_needed([0, 1, 2], [0, 1, 2]) is None


def test_names_stay_text_in_csv_and_latex(cli, tmp_path):
    two_arms(tmp_path)
    rows = list(csv.DictReader(cli("compare", tmp_path, "--csv")[1].splitlines()))
    assert [row["model.activation"] for row in rows[2:4]] == ["relu", "'=x_1&"]
    assert float(rows[3]["difference"]) == pytest.approx(0.1)
    lines = cli("compare", tmp_path, "--latex")[1].splitlines()
    assert (lines[0][:15], lines[-1]) == (r"\begin{tabular}", r"\end{tabular}")
    assert r"=x\_1\& " in lines[-3]
    assert r"70.50\% $\pm$ 1.00\%" in lines[-3]


def test_unlike_tasks_are_compared_by_a_shared_score_and_not_by_their_losses(tmp_path):
    runs(tmp_path, [0.5, 0.6])
    runs(tmp_path, [0.7, 0.8], {"task": "multi_label"}, task="multi_label")
    assert len(vit_jax.compare(tmp_path)) == 2
    with pytest.raises(vit_jax.InputError, match="different tasks"):
        vit_jax.compare(tmp_path, metric="val_loss")


def test_runs_with_unlike_scores_are_compared_only_by_their_costs(tmp_path):
    runs(tmp_path, [0.5, 0.6])
    runs(tmp_path, [0.1], {"train.epochs": 7}, objective={"score": "miou", "maximize": True})
    with pytest.raises(vit_jax.InputError, match="scored by miou"):
        vit_jax.compare(tmp_path)
    assert len(vit_jax.compare(tmp_path, metric="tflop")) == 2


def test_the_frontier_leaves_out_what_a_cheaper_group_beats():
    rows = [{"tflop": x, "mean": y} for x, y in [(4, 9), (1, 3), (2, 2), (1, 5), (3, 7), (5, 9)]]
    assert frontier(rows, True) == [(1, 5), (3, 7), (4, 9)]
    assert frontier(rows, False) == [(1, 3), (2, 2)]


def test_an_edit_to_code_that_does_not_train_splits_no_group(tmp_path):
    def entry(version):
        files = dict.fromkeys(("vit_jax/cli/parser.py", "vit_jax/viz/report.py"), version)
        return {"source": version, "files": files | {"vit_jax/models/vit.py": "same"}}

    runs(tmp_path, [0.5], code=[entry("a")])
    (resumed,) = runs(tmp_path, [0.6], code=[entry("b"), entry("c")])
    stored = Metadata.read(resumed)
    dataclasses.replace(stored, config=stored.config | {"seed": 1}).write(resumed)
    assert [row["values"] for row in vit_jax.compare(tmp_path)] == [[0.5, 0.6]]


@pytest.mark.slow
def test_modules_with_no_file_are_known_by_what_they_compute(colours, tmp_path):
    def cell(gain):
        names = {"__name__": "notebook", "GAIN": gain}
        text = "import flax.linen as nn\nclass Net(nn.Module):\n  @nn.compact\n"
        text += "  def __call__(self, x, *, train): return GAIN * nn.Dense(3)(x.mean((1, 2)))"
        exec(text, names)
        return names["Net"]()

    vits = [ViT(3, 4, width, 1, 2) for width in (8, 16)]
    for n, (module, seed) in enumerate(
        zip([*map(cell, (1, 1, 2)), *vits], (0, 1, 0, 0, 0), strict=True)
    ):
        config = tiny_config(colours, {"train.epochs": 1, "seed": seed})
        vit_jax.train(config, tmp_path / str(n), module=module)
    assert [row["runs"] for row in vit_jax.compare(tmp_path)] == [2, 1, 1, 1]


def test_the_report_has_every_seed_and_the_score_against_compute(cli, tmp_path):
    (sweep := tmp_path / "sweep").mkdir()
    for epochs, scores in {1: [0.5, 0.52], 4: [0.7, 0.72], 9: [0.6, 0.63]}.items():
        for run in runs(sweep, scores, {"train.epochs": epochs}):
            results = json.loads((run / "results.json").read_text()) | {"tflop": epochs}
            results |= {"step": 1, "parameters": 1, "seconds": 1, "images_per_second": 1}
            (run / "results.json").write_text(json.dumps(results))
    assert cli("report", sweep, f"--out={tmp_path}/r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert "0: 60.00%, 1: 63.00%" in page
    assert "Score against compute" in page


@pytest.mark.parametrize(("gain", "groups"), [(1, 1), (2, 2)], ids=["moved", "moved and edited"])
def test_only_an_edit_to_the_packages_files_splits_a_group(tmp_path, gain, groups):
    before = {
        "vit_jax/tasks/loss.py": b"GAIN = 1",
        "vit_jax/step.py": b"from vit_jax.tasks.loss import GAIN\nRATE = GAIN",
        "vit_jax/cli/main.py": b"print(1)",
    }
    after = {
        "vit_jax/objectives/__init__.py": b'"""A new folder."""',
        "vit_jax/objectives/loss.py": b"GAIN = %d" % gain,
        "vit_jax/step.py": b"from vit_jax.objectives.loss import (\n    GAIN,\n)\nRATE = GAIN",
        "vit_jax/tools/cli/main.py": b"print(2)",
    }
    old = runs(tmp_path, [0.5], code=[{"files": package_hashes(before)}])
    new = runs(tmp_path, [0.6, 0.7], code=[{"files": package_hashes(after)}])
    assert len(vit_jax.compare(*old, new[1])) == groups
