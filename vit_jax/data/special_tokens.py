"""Released names. The tokens are defined in `models/special_tokens.py`."""

from vit_jax.models.special_tokens import EOS, PAD, SOS, UNKNOWN

__all__ = ["EOS", "PAD", "SOS", "UNKNOWN"]
