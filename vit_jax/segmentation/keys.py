"""The config key that says how masks are read."""

from vit_jax.config.keys import between

KEYS = {
    # A mask's value for "no label". -1: 255 among indices, and none among grey levels or colours.
    "data.ignore_index": between(-1, 2**16 - 1, -1),
}
