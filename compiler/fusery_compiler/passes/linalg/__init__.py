"""Solves and factorisations as loops and products, which every back end can run."""

from fusery_compiler.passes.linalg.expansion import expand_linalg, has_linalg

__all__ = ["expand_linalg", "has_linalg"]
