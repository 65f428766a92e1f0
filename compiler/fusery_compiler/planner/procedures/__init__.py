"""Turns a light loop, with all that it holds, into one procedure. See docs/architecture.md."""

from fusery_compiler.planner.procedures.code import Axis
from fusery_compiler.planner.procedures.lowering import Lowered, lowered, read_behind

__all__ = ["Axis", "Lowered", "lowered", "read_behind"]
