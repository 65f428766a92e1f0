"""Reverse-mode differentiation: Gradient nodes become ordinary nodes of the same graph."""

from fusery_compiler.autodiff import contractions, elementwise, indexing, movement, reductions
from fusery_compiler.autodiff.backward import MARKS, differentiate
from fusery_compiler.autodiff.rules import RULES

# The modules of rules enter themselves in RULES.
__all__ = [
    "MARKS",
    "RULES",
    "contractions",
    "differentiate",
    "elementwise",
    "indexing",
    "movement",
    "reductions",
]
