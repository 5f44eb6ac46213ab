import json
import shutil
import signal
import time
from unittest import mock

import psutil
import pytest

import vit_jax
from tests import support
from tests.support import assert_equal, ctrl_c_at, last_state, tiny_config, tiny_flags
from vit_jax.inference.loader import LoadOptions
from vit_jax.sweeps.sweep import plan_trials, record_values
from vit_jax.training.compiled import CompiledStep
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.workdir.runs import read_metrics

SHORT = {"train.epochs": 2, "train.checkpoint_every": 500}


def command(colours, folder, *more):
    flags = [f for f in tiny_flags(colours, folder, SHORT) if "learning_rate" not in f]
    return ["sweep", *flags, *more]


@pytest.mark.slow
def test_a_sweep_compiles_once_resumes_grows_and_survives_a_divergence(cli, colours, tmp_path):
    sweep, rates = tmp_path / "sweep", "--vary=optimizer.learning_rate=0.01,1e30"
    with ctrl_c_at(2):
        vit_jax.sweep(tiny_config(colours, SHORT), sweep, {"optimizer.learning_rate": [0.01]})
    with mock.patch.object(
        CompiledStep, "_compile", autospec=True, side_effect=CompiledStep._compile
    ) as compiled:
        status, out, err = cli(*command(colours, sweep, rates, "--seeds=2", "--json"))
    good, bad = map(json.loads, out.splitlines())
    assert (status, compiled.call_count, " left." in err) == (0, 1, True)
    assert (good["metric"], good["runs"], bad["runs"], bad["diverged"]) == ("val_accuracy", 2, 0, 2)
    assert not any(
        "test" in key for trial in sweep.glob("*/") for line in read_metrics(trial) for key in line
    )

    alone = tiny_config(colours, SHORT | {"seed": 1, "data.score_test": False})
    vit_jax.train(alone, tmp_path / "alone")
    assert_equal(last_state(sweep / "learning_rate=0.01,seed=1"), last_state(tmp_path / "alone"))

    before = support.snapshot(sweep)
    more = command(colours, sweep, "--vary=optimizer.learning_rate=1e-3,1e-2", "--seeds=2")
    assert "2 trial(s), of which 1 are still to run" in cli(*more, "--shard=2/2")[2]
    assert len(list(sweep.glob("*/"))) == 5
    del before[sweep / "sweep.json"]
    assert support.snapshot(sweep).items() >= before.items()

    assert cli("report", sweep, f"--out={tmp_path}/r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert page.count('alt="optimizer.learning_rate"') == page.count('alt="Confusion"') == 1
    assert ">0 (2 diverged)<" in page


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--vary=model.registers=0,-1", "With model.registers=-1"),
        ("--vary=stem.channels=(4),(4,4,4)", "With stem.channels=(4,4,4)"),
        ("--vary=init_from=,/no/such", "No trial was started"),
        ("--vary=runtime.micro_batch", "needs values"),
        ("--vary=seed=1,2", "--seeds=N"),
        ("--vary=train.epochs=1,2", "Give train.epochs once"),
        ("--shard=3/2", "must be I/N"),
    ],
)
def test_every_trial_is_checked_before_the_first_starts(cli, colours, tmp_path, flag, message):
    status, _, err = cli(*command(colours, tmp_path / "sweep", flag))
    assert (status, message in err, (tmp_path / "sweep").exists()) == (2, True, False), err


@pytest.mark.slow
def test_a_pre_empted_slurm_job_saves_is_queued_again_and_resumes(colours, tmp_path, monkeypatch):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    from vit_jax.sweeps import slurm

    monkeypatch.setenv("PYTHONPATH", str(support.ROOT))
    config = tiny_config(
        colours, {"train.epochs": 300, "train.eval_every_epochs": 0, "train.checkpoint_every": 500}
    )
    (trial,) = plan_trials(config, {}, {}, 1, tmp_path)
    (job,) = slurm.submit([trial], tmp_path, {"cluster": "local"}, LoadOptions())
    while not read_metrics(trial.folder):
        assert not job.done()
        time.sleep(0.002)
    family = psutil.Process(int(job.job_id)).children(recursive=True)
    (task,) = [each for each in family if "submitit.core._submit" in each.cmdline()]
    task.send_signal(signal.SIGUSR2)  # As Slurm does before it takes the node away.
    assert job.result() == "val accuracy 100.00%"
    assert job.stdout().count("Starting with") == 2
    assert len(list(trial.folder.glob("checkpoints/*"))) == 2  # The signal's, and the last.

    (group,) = vit_jax.sweep(config, tmp_path, seeds=2, slurm={"cluster": "local"})
    assert (group["runs"], group["mean"]) == (2, 1)
    assert [line["step"] for line in read_metrics(trial.folder)] == list(range(2, 901, 2))


@pytest.mark.slow
def test_a_diverged_trial_is_retried_after_a_fix_and_an_extended_one_is_kept(
    cli, colours, tmp_path, monkeypatch
):
    text = "import helper\nfrom vit_jax.tasks import Classification\nclass X(Classification):\n"
    text += "  def loss(self, x, t): return super().loss(helper.GAIN * x, t)\n"
    (tmp_path / "mine.py").write_text(text)
    (tmp_path / "helper.py").write_text("GAIN = float('nan')")
    sweep, task = tmp_path / "sweep", {"task": f"{tmp_path}/mine.py:X"}
    words = command(colours, sweep, "--seeds=2", f"--config.task={task['task']}", "--json")
    assert "Every trial diverged" in cli(*words)[2]
    assert "of which 0 are still to run" in cli(*words)[2]

    (tmp_path / "helper.py").write_text("GAIN = 1")
    real = CompiledStep._compile
    monkeypatch.setattr(CompiledStep, "_compile", lambda *args: time.sleep(1) or real(*args))
    row = json.loads(cli(*words)[1])
    assert (row["runs"], row["diverged"], len(list(sweep.glob(".diverged/*/seed=*")))) == (2, 0, 2)
    assert max(vit_jax.compare(sweep, metric="seconds")[0]["values"]) < 1  # No compiling is in it.

    keys = SHORT | task | {"train.epochs": 3, "data.score_test": False}
    flags = [f for f in tiny_flags(colours, sweep / "seed=0", keys) if "learning_rate" not in f]
    assert cli(*flags, "--extend")[0] == 0
    status, out, err = cli(*words)
    assert (status, "of which 0 are still to run" in err) == (0, True)
    assert [json.loads(row)["settings"]["train.epochs"] for row in out.splitlines()] == [2, 3]


def test_the_warning_of_a_time_limit_saves_before_it_is_passed_on(colours, tmp_path):
    def requeue(*_):
        raise SystemExit([path.name for path in tmp_path.glob("checkpoints/*")])

    before, real = signal.signal(signal.SIGUSR2, requeue), CompiledStep.__call__

    def step(self, state, batch):
        if int(state.step) == 2:
            signal.raise_signal(signal.SIGUSR2)
        return real(self, state, batch)

    try:
        with (
            mock.patch.object(CompiledStep, "__call__", step),
            pytest.raises(SystemExit) as stopped,
        ):
            vit_jax.train(tiny_config(colours, SHORT), tmp_path)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert stopped.value.code == ["3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("time", "minutes"),
    [("02:00:00", 120), ("90", 90), ("5:30", 6), ("1-12", 2160), ("1-0:30", 1470)],
)
def test_slurm_gets_its_options_in_forms_that_work(
    cli, colours, tmp_path, monkeypatch, time, minutes
):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    for name in ("srun", "sbatch"):  # This cluster keeps the script, and refuses it.
        (tmp_path / name).write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/script\nexit 1\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    options = f"slurm_time={time},slurm_setup=module load cuda,slurm_partition=a,b,mem_gb=1.5"
    assert "Slurm refused" in cli(*command(colours, tmp_path / "sweep", f"--slurm={options}"))[2]
    lines = set((tmp_path / "script").read_text().splitlines())
    wanted = [f"time={minutes}", "partition=a,b", "cpus-per-task=4", "mem=1536MB"]
    assert lines >= {"module load cuda", *(f"#SBATCH --{option}" for option in wanted)}


def test_sweeps_of_two_keys_with_one_last_name_get_folders_of_their_own(colours, tmp_path):
    def folders(key):
        trials = plan_trials(tiny_config(colours), {}, {key: ["sincos"]}, 1, tmp_path)
        record_values(tmp_path, trials, [key])
        return [trial.folder.name for trial in trials]

    assert folders("init.positions") == ["positions=sincos,seed=0"]
    assert folders("model.positions") == ["model.positions=sincos,seed=0"]


def test_a_stored_trial_keeps_its_folder_when_its_name_becomes_ambiguous(
    trained, colours, tmp_path
):
    config = tiny_config(colours)
    stored = shutil.copytree(trained, tmp_path / "positions=learned,seed=0")
    (tmp_path / "sweep.json").write_text('{"vary": {"model.positions": [], "init.positions": []}}')
    vary = {"model.positions": ["learned"]}
    (trial,) = plan_trials(config, {"data.score_test": True}, vary, 1, tmp_path)
    assert trial.folder == stored


def test_another_programs_sweep_file_is_not_replaced(colours, tmp_path):
    (tmp_path / "sweep.json").write_text('{"method": "bayes"}')
    with pytest.raises(vit_jax.InputError, match="another program's"):
        vit_jax.sweep(tiny_config(colours), tmp_path)
    assert (tmp_path / "sweep.json").read_text() == '{"method": "bayes"}'


@pytest.mark.slow
def test_a_sigterm_in_a_trials_last_evaluation_stops_the_sweep(cli, colours, tmp_path):
    def evaluate(experiment, state, *, last):
        if last:
            signal.raise_signal(signal.SIGTERM)
        return real(experiment, state, last=last)

    real = PreparedExperiment.evaluate
    with mock.patch.object(PreparedExperiment, "evaluate", evaluate):
        assert cli(*command(colours, tmp_path, "--seeds=2"))[0] == 128 + signal.SIGTERM
    assert [folder.name for folder in tmp_path.glob("*/")] == ["seed=0"]
    status, out, _ = cli(*command(colours, tmp_path, "--seeds=2", "--json"))
    assert (status, json.loads(out)["runs"]) == (0, 2)
