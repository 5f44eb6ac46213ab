"""Refuses labels that look like something else."""

from vit_jax.data.sources.names import check_classes, check_spelling

__all__ = ["check_classes", "check_spelling"]
