"""TensorFlow, which only prepares TFDS data and writes TensorBoard files."""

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
