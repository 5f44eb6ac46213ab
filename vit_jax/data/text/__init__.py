"""Sentence pairs, and their tokens."""
