"""Reading a tracing error's traceback, to see where in the user's code it matters."""

import os
import traceback
from types import FrameType

from fusery.errors import FuseryError
from fusery.tracing import ownership


def _is_users(frame: FrameType) -> bool:
    return isinstance(frame.f_globals, ownership.CopiedGlobals)


def was_caught_by_user(error: BaseException) -> bool:
    """A traceback starts at the frame that caught it."""
    return error.__traceback__ is not None and _is_users(error.__traceback__.tb_frame)


def point_at_caller(error: FuseryError) -> None:
    """If it arose in a library that the user called, such as SciPy, name that call instead."""
    steps = list(traceback.walk_tb(error.__traceback__))
    own = [index for index, (frame, _) in enumerate(steps) if _is_users(frame)]
    if not own:
        return
    (caller, line), *called = steps[own[-1] :]
    file = called[0][0].f_code.co_filename if called else ""
    package = ownership.installed_package(file)
    if package and not file.startswith(ownership.OURS):
        error.where = f"{os.path.basename(caller.f_code.co_filename)}:{line}, in {package}"
        error.hint = f"call it outside, or write it in NumPy; if {package} is yours, {error.hint}"
