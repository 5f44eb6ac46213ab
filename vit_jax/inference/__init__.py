"""Using a trained model. Nothing here imports the training code."""

from vit_jax.inference.classifier import Classifier, Prediction
from vit_jax.inference.loader import load

__all__ = ["Classifier", "Prediction", "load"]
