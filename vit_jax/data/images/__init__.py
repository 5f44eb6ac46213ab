"""Pictures: finding them in a SOURCE, decoding them, and augmenting them."""
