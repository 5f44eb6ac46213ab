"""Whether one group of runs is better than another. It reads their records, and loads no model."""
