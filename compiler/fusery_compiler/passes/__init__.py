"""Passes from graph to graph. Each is linear in the graph's size, and none recurses."""

from fusery_compiler.passes.pipeline import optimize, simplify
from fusery_compiler.passes.rewriting import Pass, on, rewrites, run_passes, verify

__all__ = ["Pass", "on", "optimize", "rewrites", "run_passes", "simplify", "verify"]
