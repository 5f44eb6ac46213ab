"""What there is to learn. A task has `init`, `loss` and `evaluate`; the loop does the rest."""
