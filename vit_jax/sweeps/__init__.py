"""Sweeps of many runs, here or on a cluster, and the comparison of their results."""
