"""1,797 digits of 8x8 pixels (Alpaydin and Kaynak 1998), as scikit-learn embeds them."""

import numpy as np
from PIL import Image

from vit_jax.cache import digest
from vit_jax.data.images.examples import Examples, Source, hold_out


def open_digits() -> Source:
    """A fixed, stratified fifth is the test split."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)
    stamp = digest(pixels)
    examples = Examples(
        names=[f"digits/{row}" for row in range(len(pixels))],
        labels=digits.target.astype(np.int32),
        decode=lambda name, _: Image.fromarray(pixels[int(name.removeprefix("digits/"))]).convert(
            "RGB"
        ),
        stamp=lambda _: stamp,
    )
    train, test = hold_out(examples.labels, 0.2, seed=0)
    splits = {"train": examples.take(train), "test": examples.take(test)}
    return Source([str(digit) for digit in range(10)], splits)
