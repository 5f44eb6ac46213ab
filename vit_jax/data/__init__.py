"""From a SOURCE to batches: finding examples, decoding, ordering and augmenting them."""
