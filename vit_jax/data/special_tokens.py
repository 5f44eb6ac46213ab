"""The first four tokens of every vocabulary: padding, <unk>, and a sentence's start and end."""

from vit_jax.models.transformer import PAD

UNKNOWN, SOS, EOS = range(PAD + 1, 4)
