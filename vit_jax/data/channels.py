"""Decides from a few of a source's images whether it is RGB, or has channels of its own."""

import collections
import dataclasses

import numpy as np

from vit_jax.data.bands import ANY_CHANNELS, Bands
from vit_jax.data.examples import Examples
from vit_jax.messages import InputError, UnreadableImage

SAMPLE = 16


def channels_of(examples: Examples, given: int, first_page: bool) -> tuple[int, str]:
    """Gives `DecodeOptions.channels` and `values`. `given` is `data.channels`."""
    sample = examples.spread(SAMPLE).read_with(side=1, first_page=first_page)
    as_rgb = sum(not isinstance(x, UnreadableImage) for x in sample.read_each(lambda x: None))
    found = list(
        sample.read_with(channels=given if given not in (0, 3) else ANY_CHANNELS).read_each(
            _Look.of
        )
    )
    looks = [x for x in found if isinstance(x, _Look)]
    if not looks:
        if given not in (0, 3):
            raise InputError(f"data.channels={given} does not fit {sample.ids[0]}: {found[0]}.")
        return 0, ""  # Reading them all will say what is wrong.

    count, layout = collections.Counter((x.count, x.layout) for x in looks).most_common(1)[0][0]
    looks = [x for x in looks if (x.count, x.layout) == (count, layout)]
    kind = next(k for k in ("float", "integer", "unit", "uint8") if k in {x.kind for x in looks})
    is_deep, is_rgb = any(x.is_deep for x in looks), 2 * as_rgb > len(sample)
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
        if is_rgb and may_be_alpha and np.mean([x.is_soft for x in looks]) > 0.5:
            raise InputError(
                f"The last of the images' {count} channels may be transparency, or a band such as "
                f"infrared. Add --config.data.channels=3 for the first, or {count} for the second."
            )
        if is_rgb and not (layout == "array" and is_deep):
            return 0, ""
    return count, kind


@dataclasses.dataclass(frozen=True)
class _Look:
    count: int
    layout: str
    kind: str
    is_deep: bool  # Whether 8 bits would lose some of it.
    is_soft: bool  # Whether its last channel, as transparency, would leave most pixels half seen.

    @classmethod
    def of(cls, image: Bands) -> "_Look":
        white = {"unit": 1, "uint8": 255}.get(image.kind, 65535)
        levels = image.values * (255 / white)
        is_deep = white > 255 or np.abs(levels - levels.round()).max() > 1e-3
        is_soft = np.isin(image.values[..., -1], (0, white)).mean() < 0.5
        return cls(image.values.shape[2], image.layout, image.kind, bool(is_deep), bool(is_soft))
