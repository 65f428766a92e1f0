"""Passes from graph to graph. Each is linear in the graph's size, and recurses only into bodies."""

from fusery_compiler.passes.pipeline import optimize, simplify
from fusery_compiler.passes.rewriting import Pass, everywhere, on, rewrites, run_passes, verify

__all__ = ["Pass", "everywhere", "on", "optimize", "rewrites", "run_passes", "simplify", "verify"]
