"""Fourier transforms, as short chains of products with tables that are computed at load."""

from fusery_compiler.planner.fourier.expansion import expand_transforms

__all__ = ["expand_transforms"]
