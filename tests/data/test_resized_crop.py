import jax
import numpy as np
from PIL import Image

from vit_jax.data.strong_augment import enlarged, random_part


def test_a_part_is_enlarged_as_pillow_does_it():
    pixels = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
    for top, left, height, width in ((2.5, 3.25, 7, 11.5), (0, 0, 12, 9)):
        box = (left, top, left + width, top + height)
        expected = Image.fromarray(pixels).resize((20, 12), Image.Resampling.BILINEAR, box)
        actual = jax.jit(enlarged)(pixels, np.float32([top, left, height, width]))
        np.testing.assert_allclose(actual, np.asarray(expected), atol=1.1)


def test_parts_lie_within_the_image_and_cover_the_range_of_areas():
    draw = jax.jit(jax.vmap(lambda key: random_part(key, (10, 20, 3), 0.3)))
    top, left, height, width = np.array(draw(jax.random.split(jax.random.key(0), 500))).T
    assert min(top.min(), left.min(), (10 - top - height).min(), (20 - left - width).min()) > -1e-4
    np.testing.assert_allclose(
        np.quantile(height * width / 200, [0, 0.5, 1]), [0.3, 0.65, 1], atol=0.04
    )
    assert 1.25 < (width / height / 2).max() <= 4 / 3 + 1e-4
