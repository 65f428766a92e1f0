"""Reading a tracing error's traceback, to see where in the user's code it matters."""

import dis
import os
import traceback

from fusery.array import tensor
from fusery.errors import FuseryError
from fusery.tracing import ownership


def was_hidden(error: BaseException) -> bool:
    """Whether the user's code caught an error, or a built-in that it called. Neither should."""
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame  # a traceback starts at the last frame that it reached
    if frame.f_globals is vars(tensor) and frame.f_back:
        frame = frame.f_back
    return ownership.is_copy(frame)


def is_deliberate(error: BaseException) -> bool:
    """Whether it comes from a `raise` or an `assert` of the user's."""
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    if step is None or not ownership.is_copy(step.tb_frame):
        return False
    return dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


def point_at_caller(error: FuseryError) -> None:
    """If it arose in a library that the user called, such as SciPy, name that call instead."""
    steps = list(traceback.walk_tb(error.__traceback__))
    own = [index for index, (frame, _) in enumerate(steps) if ownership.is_copy(frame)]
    if not own:
        return
    (caller, line), *called = steps[own[-1] :]
    file = called[0][0].f_code.co_filename if called else ""
    package = ownership.installed_package(file)
    if package and not file.startswith(ownership.OURS):
        error.where = f"{os.path.basename(caller.f_code.co_filename)}:{line}, in {package}"
        error.hint = f"call it outside, or write it in NumPy; if {package} is yours, {error.hint}"
