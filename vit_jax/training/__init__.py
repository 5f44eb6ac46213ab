"""Training. Start at `train.py`, which reads from top to bottom, and then `step.py`."""
