"""Sweeps: many runs that differ in a few keys, here or on a cluster."""
