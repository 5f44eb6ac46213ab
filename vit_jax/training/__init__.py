"""The one training loop, and its state, step, optimiser and logs."""
