"""Logs to Trackio, a tracker that keeps its runs in a local SQLite file. Others are much the same.

pip install trackio
python main.py --config=quickstart --workdir=/tmp/tracked \\
  --config.runtime.writer=examples/tracker.py:Trackio
trackio show --project annotated-vit
"""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import trackio
from clu import metric_writers


class Trackio(metric_writers.LoggingWriter):
    """Training calls `write_hparams` once, and then only `write_scalars`, `flush` and `close`."""

    def __init__(self, workdir: str) -> None:
        super().__init__()
        self.name = workdir  # So a run that resumes goes on with its own curves.

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the results.
            self.run = trackio.init(
                "annotated-vit", self.name, config=dict(hparams), resume="allow"
            )

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        self.run.log(dict(scalars), step=step)

    def close(self) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            self.run.finish()
