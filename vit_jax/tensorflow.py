"""Imports TensorFlow Datasets, and TensorFlow, which only prepares data and writes TensorBoard."""

import logging
import os
from typing import Any


def import_tensorflow() -> Any:
    """Imports it quietly, and keeps it off the GPU, whose memory it would take from JAX."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # Importing JAX sets it to 1.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Announced whatever the log level.
    import tensorflow as tf

    tf.get_logger().setLevel(logging.ERROR)
    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")
    return tf


def import_tfds() -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    # Otherwise TFDS asks a cloud bucket about local data, and hangs for minutes when offline.
    gcs_utils._is_gcs_disabled = True
    return tfds
