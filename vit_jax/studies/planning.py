"""From a config and the values to vary, to a sweep's trials and their folders."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax.building.combinations import check_combinations
from vit_jax.building.settling import settled
from vit_jax.cache import digest
from vit_jax.comparison.trials import SWEEP_FILE, trials_in, varied_in
from vit_jax.config import load_config, resolve
from vit_jax.config.defaults import flatten, stored_config
from vit_jax.messages import InputError
from vit_jax.training.optimizer import OPTIMIZERS
from vit_jax.training.trainer import TRACED
from vit_jax.workdir import runs
from vit_jax.workdir.metadata import write_json

MAX_TRIALS = 10_000


@dataclasses.dataclass(frozen=True)
class Planned:
    config: ConfigDict
    folder: Path
    varied: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def program(self) -> str:
        """Trials with the same one share their data and all that is compiled."""
        ours = self.config.optimizer.name in OPTIMIZERS  # Others get their decay as a constant.
        free = {"seed", *(f"optimizer.{name}" for name in (TRACED if ours else ["learning_rate"]))}
        return repr(sorted((k, v) for k, v in flatten(self.config).items() if k not in free))

    @property
    def ended(self) -> bool:
        return any(
            (self.folder / name).exists() for name in (runs.RESULTS_FILE, runs.DIVERGED_FILE)
        )


def plan_trials(
    config: ConfigDict | str | Path,
    overrides: Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]],
    seeds: int,
    sweep: Path,
) -> list[Planned]:
    _check_request(overrides, vary, seeds)
    found = sorted(trials_in(sweep), key=lambda trial: not trial.metadata.extensions)
    # An extended trial answers to both its lengths, unless another was planned at that length.
    existing = {_identity(t.config, vary): t for t in found}
    existing |= {_identity(t.first_config, vary): t for t in found}
    planned: dict[Path, Planned] = {}
    for values in itertools.product(*vary.values()):
        chosen = dict(zip(vary, values, strict=True))
        changes = {"data.score_test": False} | dict(overrides) | chosen
        try:
            read = load_config if isinstance(config, str | Path) else resolve
            base = settled(read(config, changes), None)
            check_combinations(base, own_module=False)
        except InputError as error:
            trial = ", ".join(f"{key}={value}" for key, value in chosen.items())
            raise InputError(
                f"No trial was started. With {trial or 'this config'}: {error}"
            ) from error
        for seed in range(base.seed, base.seed + seeds):
            each = resolve(base, {"seed": seed})
            identity = _identity(flatten(stored_config(flatten(each))), vary)
            stored = existing.get(identity)
            folder = stored.folder if stored else sweep / _name(each, vary)
            if stored and stored.metadata.extensions:
                each = resolve(each, {"train.epochs": stored.config["train.epochs"]})
            planned[folder] = Planned(each, folder, {key: base[key] for key in vary})
    trials = list(planned.values())
    programs = list(dict.fromkeys(trial.program for trial in trials))
    return sorted(trials, key=lambda trial: programs.index(trial.program))


def record_values(sweep: Path, trials: list[Planned], keys: Sequence[str]) -> None:
    """`compare` takes the first values that were ever asked for as the baseline."""
    vary = varied_in(sweep)
    for key in keys:
        vary[key] = list(dict.fromkeys([*vary.get(key, ()), *(t.varied[key] for t in trials)]))
    sweep.mkdir(parents=True, exist_ok=True)
    write_json(sweep / SWEEP_FILE, {"vary": vary})


def _check_request(
    overrides: Mapping[str, Any], vary: Mapping[str, Sequence[Any]], seeds: int
) -> None:
    count = seeds
    for key, values in vary.items():
        if key == "seed":
            raise InputError("To vary the seed, give --seeds=N. They count from the config's seed.")
        if key in overrides or isinstance(values, str) or not len(values):
            raise InputError(f"Give {key} once, with a list of values: --vary={key}=V1,V2.")
        count *= len(values)
    if not 1 <= count <= MAX_TRIALS:
        raise InputError(f"That is {count:,} trials. A sweep has from 1 to {MAX_TRIALS:,}.")


def _identity(config: dict[str, Any], varied: Mapping[str, Any]) -> str:
    settings = {
        k: v if k in varied else runs.setting(k, v) for k, v in config.items() if k != "rules"
    }
    return repr(sorted(settings.items()))


def _name(config: ConfigDict, varied: Mapping[str, Any]) -> str:
    """Readable where the values allow it, and never the same for two trials."""
    parts = [f"{key.rpartition('.')[2]}={config[key]}" for key in varied]
    name = ",".join(re.sub(r"=.*/", "=", part) for part in parts)
    plain = re.sub(r"[^\w.=,+-]+", "_", name)[:120]
    suffix = "" if plain == ",".join(parts) else f"-{digest(parts)[:6]}"
    return f"{plain}{suffix}{',' * bool(parts)}seed={config.seed}"
