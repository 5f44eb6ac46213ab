"""What there is to learn, with one objective in each file. Subclass `Task` for one of your own."""

from vit_jax.tasks.classification import Classification
from vit_jax.tasks.mae import Mae
from vit_jax.tasks.multi_label import MultiLabel
from vit_jax.tasks.pretraining import Pretraining
from vit_jax.tasks.regression import Regression, Values
from vit_jax.tasks.segmentation import Segmentation
from vit_jax.tasks.semi_supervised import SemiSupervised
from vit_jax.tasks.simclr import Simclr
from vit_jax.tasks.task import Task

__all__ = ["Classification", "Pretraining", "Segmentation", "Task"]

IMAGE_TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multi_label": MultiLabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "values": Values,
    "mae": Mae,
    "simclr": Simclr,
    "semi_supervised": SemiSupervised,
}
