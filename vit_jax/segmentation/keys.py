"""The config keys that say how masks are found and read."""

from vit_jax.config.keys import Key, between

KEYS = {
    "data.images": Key(""),  # The images' pattern, as `JPEGImages/*.jpg`. Empty: found by name.
    "data.masks": Key(""),  # The masks' pattern, such as `masks/*_mask.png`. Empty: found by name.
    # A mask's value for "no label". -1: 255 among indices, and none among grey levels or colours.
    "data.ignore_index": between(-1, 2**16 - 1, -1),
}
