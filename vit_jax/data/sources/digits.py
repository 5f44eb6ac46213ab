"""1,797 digits of 8x8 pixels (Alpaydin and Kaynak 1998), as scikit-learn embeds them."""

import numpy as np

from vit_jax.cache import digest
from vit_jax.data.decoding import decoded
from vit_jax.data.examples import Examples, Source
from vit_jax.data.sampling import hold_out


def open_digits(argument: str = "", archive: str = "") -> Source:
    """Opens the digits. A fixed, stratified fifth of them is the test split."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)
    identity = digest(pixels)
    examples = Examples(
        ids=[f"digits/{row}" for row in range(len(pixels))],
        labels=digits.target.astype(np.int32),
        class_names=[str(digit) for digit in range(10)],
        decode=lambda id, reading: decoded(pixels[int(id.removeprefix("digits/"))], reading),
        stamp=lambda id: (identity, id),
        identities=frozenset([identity]),
        curated=True,
    )
    train, test = hold_out(examples.labels, 0.2, seed=0)
    return {"train": examples.take(train), "test": examples.take(test)}
