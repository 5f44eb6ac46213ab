"""Decides from a few of a source's images whether it is RGB, or has channels of its own."""

import collections
import dataclasses

import numpy as np

from vit_jax.data.bands import ANY_CHANNELS, Bands
from vit_jax.data.examples import Examples
from vit_jax.messages import InputError, UnreadableImage

SAMPLE = 16


def channels_of(examples: Examples, given: int, first_page: bool) -> tuple[int, str]:
    """Returns `DecodeOptions.channels` and `values`. `given` is `data.channels`."""
    sample = examples.spread(SAMPLE).read_with(side=1, first_page=first_page)
    rgb_count = sum(not isinstance(x, UnreadableImage) for x in sample.read_each(lambda x: None))
    is_rgb = 2 * rgb_count > len(sample)
    wants_bands = given not in (0, 3)
    as_bands = sample.read_with(channels=given if wants_bands else ANY_CHANNELS)
    found = list(as_bands.read_each(_Look.of))
    looks = [x for x in found if isinstance(x, _Look)]
    if not looks:
        if wants_bands:
            raise InputError(f"data.channels={given} does not fit {sample.ids[0]}: {found[0]}.")
        return 0, ""  # The scan of every image will say what is wrong.

    count, layout = collections.Counter((x.count, x.layout) for x in looks).most_common(1)[0][0]
    looks = [x for x in looks if (x.count, x.layout) == (count, layout)]
    kinds = {x.kind for x in looks}
    widest_kind = next(kind for kind in ("float", "integer", "unit", "uint8") if kind in kinds)
    is_deep = any(x.is_deep for x in looks)
    if given == 3:
        if is_rgb and not (is_deep and count == 3):
            return 0, ""
        if count != 3:
            raise InputError(f"data.channels=3 does not fit these images, which have {count}.")
    elif not given:
        if layout == "colour pages":
            raise InputError(
                f"The TIFFs have several pages in colour. Add --config.data.channels={count} to "
                "take all of them, or --config.data.first_page=true."
            )
        may_be_alpha = layout == "alpha" or (layout == "array" and count == 4)
        is_mostly_soft = np.mean([x.is_soft for x in looks]) > 0.5
        if is_rgb and may_be_alpha and is_mostly_soft:
            raise InputError(
                f"The last of the images' {count} channels may be transparency, or a band such as "
                f"infrared. Add --config.data.channels=3 if it is transparency, or {count} if it "
                "is a band."
            )
        if is_rgb and not (layout == "array" and is_deep):
            return 0, ""
    return count, widest_kind


@dataclasses.dataclass(frozen=True)
class _Look:
    """What one image says about the source's channels."""

    count: int
    layout: str
    kind: str
    is_deep: bool  # Whether 8 bits would lose some of the values.
    is_soft: bool  # Whether the last channel, as alpha, would make most pixels translucent.

    @classmethod
    def of(cls, image: Bands) -> "_Look":
        white = {"unit": 1, "uint8": 255}.get(image.kind, 65535)
        levels = image.values * (255 / white)
        is_deep = white > 255 or np.abs(levels - levels.round()).max() > 1e-3
        is_soft = np.isin(image.values[..., -1], (0, white)).mean() < 0.5
        return cls(image.values.shape[2], image.layout, image.kind, bool(is_deep), bool(is_soft))
