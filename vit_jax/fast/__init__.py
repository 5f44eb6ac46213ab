"""Faster ways to compute what `models/` says. Without them, only the speed would change."""
