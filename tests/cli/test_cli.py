import csv
import io
import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import jax
import pytest
from safetensors import SafetensorError

from tests.support import ROOT, tiny_config, tiny_flags, write_colours
from vit_jax.config import packaged_configs
from vit_jax.training.build import prepare


@pytest.fixture
def nothing_compiles(monkeypatch):
    compiled = []

    def listen(event, duration, **_):
        compiled.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not any(compiled)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.epoch=3", "Did you mean train.epochs"),
        ("--config.epochs=3", "Did you mean train.epochs"),
        ("--config.train.epochs=1.5", "must be a whole number"),
        ("--config.train.epochs=0", "must be 1 or more"),
        ("--config.optimizer.learning_rate=nan", "must be more than 0"),
        ("--config.train.epochs", "needs a value"),
        ("--work-dir=x", "unrecognized arguments: --work-dir"),
        ("--epochs=3", "such as --config.train.epochs=5"),
        ("--config.optimizer.lr=1", "Did you mean optimizer.learning_rate?"),
        ("--config.runtime.process_id=1", "needs runtime.coordinator"),
        ("--workdir=a\\b", "cannot contain a backslash"),
        ("--workdir=gs://bucket/run", "gs:// is not supported"),
        ("--config=mini", "one of: "),
        ("--config.model.patch_size=3", "does not divide data.image_size=8x8"),
        ("--config.model.num_heads=3", "must be a multiple of model.num_heads=3"),
        ("--config.data.source=/no/such/folder", "There is no data at '/no/such/folder'"),
        ("--config.runtime.devices=99", "runtime.devices=99"),
        ("--config.model.distill_token=true", "needs a teacher"),
        ("--config.model.name=resnet", "needs stages"),
        ("--config.stem.whiten_stride=2", "needs a stem"),
    ],
)
def test_bad_input_is_refused_early(
    cli, colours, tmp_path, nothing_compiles, monkeypatch, flag, message
):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*tiny_flags(colours, tmp_path / "run"), flag)
    assert (status, out) == (2, "")
    assert message in err
    assert not list(tmp_path.iterdir())


def test_a_workdir_among_the_images_is_refused(cli, tmp_path, nothing_compiles):
    status, _, err = cli(*tiny_flags(write_colours(tmp_path, 3), tmp_path / "run"))
    assert (status, (tmp_path / "run").exists()) == (2, False)
    assert "is in the folder of images" in err


def test_an_unreadable_image_stops_training_unless_skipped(
    cli, colours, tmp_path, nothing_compiles
):
    data = shutil.copytree(colours, tmp_path / "data")
    (data / "train/red/bad.jpg").write_text("no image")
    status, _, err = cli(*tiny_flags(data, tmp_path / "run"))
    assert status == 2
    assert "train/red/bad.jpg: not an image" in err
    assert "data.skip_unreadable=true" in err
    skipping = tiny_flags(data, tmp_path / "run", {"data.skip_unreadable": True})
    status, out, err = cli(*skipping, "--dry-run")
    assert status == 0
    assert "30 train" in out
    assert "bad.jpg" in err


def test_dry_run_prints_the_run_and_writes_nothing(cli, tmp_path, nothing_compiles):
    flags = ["--config.data.source", "digits", f"--workdir={tmp_path}/run", "--dry-run"]
    status, out, _ = cli("--config=mini_vit", *flags)
    assert status == 0
    for expected in (
        "optimizer.learning_rate = 0.0003",
        "809,354 parameters",
        "1,438 train",
        "10 classes: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9",
        "CPU",
    ):
        assert expected in out
    assert not (tmp_path / "run").exists()


def test_help_lists_every_config(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--help")
    out = capsys.readouterr().out
    assert {"mini_vit", "quickstart"} <= set(packaged_configs())
    assert all(f"\n  {name} " in out for name in packaged_configs())


@pytest.mark.parametrize("command", [["evaluate"], ["predict", "a.png"]])
def test_a_folder_without_a_model_is_refused(cli, tmp_path, command):
    status, _, err = cli(command[0], tmp_path, *command[1:])
    assert status == 2
    assert "holds no model" in err


def test_predict_reports_bad_files_and_goes_on(cli, trained, colours, tmp_path):
    good = colours / "test/red/0.png"
    bad = tmp_path / "bad.png"
    bad.write_bytes(good.read_bytes()[:60])
    missing = tmp_path / "missing.png"
    status, out, err = cli("predict", trained, bad, good, missing, "--json")
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 2
    assert [line["path"] for line in lines if "error" in line] == [str(bad), str(missing)]
    assert [line["labels"][0] for line in lines if "error" not in line] == ["red"]
    assert "missing.png: No such file" in err


def test_predict_takes_files_and_folders(cli, trained, colours):
    paths = [colours / "train/blue/0.png", colours / "test"]
    status, out, _ = cli("predict", trained, *paths, "--json", "--top-k=2")
    lines = [json.loads(line) for line in out.splitlines()]
    assert (status, len(lines)) == (0, 13)
    for line in lines:
        assert line["labels"][0] == line["path"].split("/")[-2]
        assert 1 > line["probabilities"][0] > line["probabilities"][1] > 0


def test_predict_goes_past_a_folder_that_it_may_not_list(cli, trained, colours, monkeypatch):
    real = os.scandir

    def scandir(path):
        if str(path).endswith("green"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    status, out, err = cli("predict", trained, colours / "test", "--json")
    assert (status, out.count('"labels"'), out.count('"error"')) == (2, 8, 1)
    assert "green: Permission denied" in err


def test_predict_prints_text_and_tables_that_stay_text(
    cli, trained, colours, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(colours / "test/red/0.png", name := "=1+1,\x1b[2J.png")
    status, out, _ = cli("predict", trained, name)
    assert (status, out.splitlines()[0]) == (0, "=1+1,\\x1b[2J.png")
    assert out.splitlines()[1].endswith("%  red")
    (row,) = csv.DictReader(io.StringIO(cli("predict", trained, name, "--csv")[1]))
    assert (row["path"], row["label_1"], row["error"]) == ("'=1+1,\\x1b[2J.png", "red", "")


def test_no_cell_is_a_formula_where_semicolons_separate(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = cli("predict", trained, "a;=1+1; @b;c-d.png", "--csv")[1]
    assert out.splitlines()[1].startswith("a;'=1+1;' @b;c-d.png,")


def test_results_are_utf8_in_any_locale(cli, trained, colours, tmp_path, monkeypatch):
    image = shutil.copy(colours / "test/red/0.png", tmp_path / "猫.png")
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    assert cli("predict", trained, image, "--csv")[0] == 0
    assert "猫.png,red" in out.buffer.getvalue().decode()


def test_a_table_with_an_impossible_file_name_is_refused(cli, trained, tmp_path):
    (table := tmp_path / "labels.csv").write_text("path,label\n0.png\0,red\n")
    status, _, err = cli("evaluate", trained, f"--data={table}")
    assert status == 2
    assert "0.png\\x00" in err


def test_a_tuning_run_scores_the_test_split_only_when_asked(cli, colours, workdir):
    tuning = tiny_config(colours, {"data.score_test": False, "data.eval_limit": 9})
    prepare(tuning).metadata.write(workdir)
    prepare(tuning).data.seen().write(workdir)
    (workdir / "splits.json.gz").unlink()
    assert json.loads(cli("evaluate", workdir, "--json")[1])["split"] == "val"
    scores = json.loads(cli("evaluate", workdir, "--split=test", "--json")[1])
    assert (scores["split"], scores["examples"]) == ("test", 9)


def test_a_test_split_that_came_after_training_must_be_named(cli, colours, workdir, tmp_path):
    shutil.copytree(colours / "train", tmp_path / "data/train")
    prepare(tiny_config(tmp_path / "data")).metadata.write(workdir)
    (workdir / "splits.json.gz").unlink()
    shutil.copytree(colours / "test", tmp_path / "data/test")
    status, _, err = cli("evaluate", workdir)
    assert status == 2
    assert "The test split" in err
    assert "with evaluate --data" in err


@pytest.mark.parametrize("flags", [["report"], ["export", "--format=safetensors"]], ids=str)
def test_a_full_disk_is_no_bad_input(cli, trained, tmp_path, monkeypatch, flags):
    monkeypatch.setattr("vit_jax.cli.report.render_report", lambda *_: "")
    full = "No space left on device"
    monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError(28, full)))
    monkeypatch.setattr("safetensors.numpy.save_file", mock.Mock(side_effect=SafetensorError(full)))
    status, _, err = cli(*flags, trained, f"--out={tmp_path}/out.html")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "out.html: the disk is full" in err


def test_a_failed_write_leaves_the_old_page(cli, trained, tmp_path, monkeypatch):
    page = tmp_path / "report.html"
    monkeypatch.setattr("vit_jax.cli.report.render_report", lambda *_: "the old page")
    cli("report", trained, f"--out={page}")
    monkeypatch.setattr("vit_jax.cli.report.render_report", lambda *_: "the new page")
    monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError(27, "File too large")))
    assert cli("report", trained, f"--out={page}")[0] == 1
    assert [file.read_text().splitlines()[0] for file in tmp_path.iterdir()] == ["the old page"]


def test_predict_says_what_it_passed_over(cli, trained, colours, tmp_path):
    for name in ("a.png", "no extension"):
        shutil.copy(colours / "test/red/0.png", tmp_path / name)
    (tmp_path / "loop").symlink_to("loop")
    status, out, err = cli("predict", trained, tmp_path, "--json")
    assert (status, out.count("\n"), "Passed over 2 file(s)" in err) == (0, 1, True)


@pytest.mark.parametrize("lost_in", ["a callback", "an import"])
def test_ctrl_c_is_never_lost(lost_in, tmp_path):
    (tmp_path / "library.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    script = f"""
import signal, sys, time
from vit_jax import cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
class Dying:
    def __del__(self): signal.raise_signal(signal.SIGINT)
def run(_):
    try: {"Dying()" if lost_in == "a callback" else "import library"}
    except BaseException: pass
    time.sleep(20)
    print("ran on")
cli._run = run
sys.exit(cli.main([]))
"""
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, **options)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "Stopped.\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
def test_results_that_cannot_be_written_are_an_error(cli, trained, colours, monkeypatch):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr("sys.stdout", full)
        status, _, err = cli("predict", trained, colours / "test")
    assert (status, err) == (1, "Error: the disk is full.\n")


def test_evaluate_repeats_the_runs_own_score(cli, trained):
    scores = json.loads(cli("evaluate", trained, "--json")[1])
    results = json.loads((trained / "results.json").read_text())
    assert (scores["accuracy"], scores["examples"]) == (results["test_accuracy"], 12)
    assert scores["loss"] == pytest.approx(results["test_loss"], rel=1e-4)
    assert "train: accuracy 100.00%" in cli("evaluate", trained, "--split=train")[1]
    assert "Choose from train, test" in cli("evaluate", trained, "--split=val")[2]


def test_labels_follow_the_models_class_names(cli, trained, tmp_path):
    write_colours(tmp_path, 5, seed=5, classes=["blue", "red"])
    scores = json.loads(cli("evaluate", trained, f"--data={tmp_path}", "--json")[1])
    assert (scores["accuracy"], scores["examples"]) == (1, 10)
    assert list(scores["per_class"]) == ["blue", "red"]
    (tmp_path / "red").rename(tmp_path / "pink")
    status, _, err = cli("evaluate", trained, f"--data={tmp_path}")
    assert status == 2
    assert "not trained on:\n  pink" in err


def test_search_passes_over_an_unreadable_image_when_asked(cli, trained, tmp_path):
    folder = write_colours(tmp_path / "data", 1)
    (folder / "red/broken.png").write_text("no image")
    command = ("search", trained, folder, f"--like={folder}/red/0.png")
    assert cli(*command)[0] == 2
    assert cli(*command, "--skip-unreadable")[0] == 0
