"""Loads compiled artifacts and runs them, with no compiler present."""

from fusery.runtime.arrays import as_array
from fusery.runtime.loading import load, load_all
from fusery.runtime.profile import Profile
from fusery.runtime.program import Program

__all__ = ["Profile", "Program", "as_array", "load", "load_all"]
