"""The config keys of translation, which has none of those for images."""

from vit_jax.config.keys import MAX_DEPTH, MAX_WIDTH, Key, between, fraction

KEYS = {
    "data.source_language": Key("de"),  # The language to translate from, as its files' extension.
    "data.target_language": Key("en"),  # The language to translate into, as its files' extension.
    # The size of the vocabulary, which both languages share.
    "data.vocab_size": between(8, 2**20, 8000),
    "data.max_length": between(2, 1024, 128),  # The most tokens that a sentence may have.
    "data.skip_too_long": Key(False),  # Leave out longer sentences, instead of stopping.
    "model.width": between(1, MAX_WIDTH, 512),  # The size of each token.
    # The number of blocks in the encoder, and also in the decoder.
    "model.depth": between(1, MAX_DEPTH, 6),
    "model.num_heads": between(1, 1024, 8),  # The number of heads in each attention layer.
    "model.mlp_ratio": between(1, 64, 4.0),  # The MLP's hidden size, as a multiple of the width.
    # Put each norm before its sub-layer. False is the paper's "Add & Norm".
    "model.pre_norm": Key(False),
    # The dropout rate on the embeddings and on each sub-layer's output.
    "model.residual_dropout": fraction(0.1),
    "model.dropout": fraction(0.0),  # The dropout rate on the attention weights and in the MLP.
    # Beam search divides a translation's log probability by its length to this power.
    "decode.length_penalty": between(0, 5, 1.0),
}
