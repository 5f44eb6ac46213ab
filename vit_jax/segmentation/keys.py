"""The config keys that say how masks are found and read."""

from vit_jax.config.keys import Key, between

KEYS = {
    # Patterns such as `JPEGImages/*.jpg` and `masks/*_mask.png`. Empty: found by the files' names.
    "data.images": Key(""),
    "data.masks": Key(""),
    # A mask's value for "no label". -1: 255 among indices, and none among grey levels or colours.
    "data.ignore_index": between(-1, 2**16 - 1, -1),
}
