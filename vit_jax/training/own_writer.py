"""`runtime.writer`: sends the config and the logged lines to a metric writer of the user's own."""

import inspect
from typing import Any

from vit_jax import own_code
from vit_jax.config.keys import flatten
from vit_jax.tensorflow import import_tensorflow
from vit_jax.training.experiment import Experiment
from vit_jax.training.logs import Writer


class OwnWriter(Writer):
    def open(self) -> Any:
        config = self.experiment.config
        make = own_code.find(config.runtime.writer)
        takes_workdir = bool(inspect.signature(make).parameters)
        writer = make(str(self.run.workdir.absolute())) if takes_workdir else make()
        values = flatten(config).items()
        writer.write_hparams({n: x if isinstance(x, int | float) else str(x) for n, x in values})
        return writer

    def explain(self, cause: str) -> str:
        return (
            f"Could not write to {self.experiment.config.runtime.writer}: {cause}. Fix that, or "
            "run again without the writer, with --config.runtime.writer=."
        )


def with_own_writer(experiment: Experiment) -> Experiment:
    import_tensorflow()  # Otherwise clu's writers would import it, and leave it on the accelerator.
    own_code.find(experiment.config.runtime.writer)  # A wrong name is refused before the run.
    return experiment.with_callback(OwnWriter)
