"""The encoder-decoder Transformer, which translates text."""
