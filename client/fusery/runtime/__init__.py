"""Loads compiled artifacts and runs them, with no compiler present."""

from fusery.runtime.arrays import as_array
from fusery.runtime.device_arrays import DeviceArray
from fusery.runtime.loading import load, load_all
from fusery.runtime.profile import Profile
from fusery.runtime.program import Program
from fusery.runtime.shapes import ProgramSet, load_shapes
from fusery.runtime.tied import replace_weights

__all__ = [
    "DeviceArray",
    "Profile",
    "Program",
    "ProgramSet",
    "as_array",
    "load",
    "load_all",
    "load_shapes",
    "replace_weights",
]
