"""The config keys of translation, which has none of those for images."""

from vit_jax.config.keys import MAX_DEPTH, MAX_WIDTH, Key, between, fraction

KEYS = {
    "data.source_language": Key("de"),  # The two languages are the files' extensions.
    "data.target_language": Key("en"),
    "data.vocab_size": between(8, 2**20, 8000),  # Both languages share one vocabulary.
    "data.max_length": between(2, 1024, 128),  # Tokens in a sentence.
    "data.skip_too_long": Key(False),
    "model.width": between(1, MAX_WIDTH, 512),
    "model.depth": between(1, MAX_DEPTH, 6),  # The encoder and the decoder each have this.
    "model.num_heads": between(1, 1024, 8),
    "model.mlp_ratio": between(1, 64, 4.0),
    "model.pre_norm": Key(False),
    "model.residual_dropout": fraction(0.1),
    "model.dropout": fraction(0.0),  # On the attention weights and inside the MLP.
    "decode.length_penalty": between(0, 5, 1.0),
}
