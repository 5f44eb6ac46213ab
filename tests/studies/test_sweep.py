import json
import signal
import time
from unittest import mock

import psutil
import pytest

import vit_jax
from tests import support
from tests.support import assert_equal, ctrl_c_at, last_state, tiny_config, tiny_flags
from vit_jax.inference.witness import Trust
from vit_jax.studies.planning import plan_trials
from vit_jax.training.trainer import Trainer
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
        Trainer, "_compile", autospec=True, side_effect=Trainer._compile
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
    assert "<td>0 (2 diverged)" in page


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
def test_a_pre_empted_slurm_job_is_queued_again_and_resumes(colours, tmp_path, monkeypatch):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    from vit_jax.studies import slurm

    monkeypatch.setenv("PYTHONPATH", str(support.ROOT))
    config = tiny_config(colours, {"train.epochs": 30, "train.eval_every_epochs": 0})
    (trial,) = plan_trials(config, {}, {}, 1, tmp_path)
    (job,) = slurm.submit([trial], tmp_path, {"cluster": "local"}, Trust())
    while not (trial.folder / "checkpoints/5").exists():
        assert not job.done()
        time.sleep(0.02)
    family = psutil.Process(int(job.job_id)).children(recursive=True)
    (task,) = [each for each in family if "submitit.core._submit" in each.cmdline()]
    task.send_signal(signal.SIGUSR2)  # As Slurm does before it takes the node away.
    assert job.result() == "val accuracy 100.00%"
    assert job.stdout().count("Starting with") == 2

    (group,) = vit_jax.sweep(config, tmp_path, seeds=2, slurm={"cluster": "local"})
    assert (group["runs"], group["mean"]) == (2, 1)
    assert [line["step"] for line in read_metrics(trial.folder)] == list(range(2, 91, 2))
