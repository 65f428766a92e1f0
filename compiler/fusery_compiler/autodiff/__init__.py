"""Differentiation: requests for derivatives become ordinary nodes of the same graph."""

from fusery_compiler.autodiff import (
    contractions,
    elementwise,
    fourier,
    indexing,
    linalg,
    movement,
    reductions,
)
from fusery_compiler.autodiff.control import branches, loops
from fusery_compiler.autodiff.expansion import differentiate, needs_differentiating
from fusery_compiler.autodiff.rules import REVERSALS, RULES

# The modules of rules enter themselves in RULES and REVERSALS.
__all__ = [
    "REVERSALS",
    "RULES",
    "branches",
    "contractions",
    "differentiate",
    "elementwise",
    "fourier",
    "indexing",
    "linalg",
    "loops",
    "movement",
    "needs_differentiating",
    "reductions",
]
