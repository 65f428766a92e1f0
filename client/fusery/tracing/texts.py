"""Text that a function makes of traced values, as in f"w{i}".

Text that goes straight to `print` or a log decides nothing. Any other may, so its value is compiled
in and guarded, or refused. Which of the two it is only shows later, so that waits for the end.
"""

import itertools
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from fusery.tracing import ownership

_DEBUGGERS = {"bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy"}


class _Span(NamedTuple):
    """The source text of the expression that a frame is evaluating."""

    code: CodeType
    start: tuple[int, int]
    end: tuple[int, int]

    @staticmethod
    def of(frame: FrameType) -> "_Span":
        position = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        line, last_line, column, last_column = (number or 0 for number in position)
        return _Span(frame.f_code, (line, column), (last_line, last_column))

    def holds(self, other: "_Span") -> bool:
        return self.code is other.code and self.start <= other.start and other.end <= self.end


def _frames() -> list[FrameType]:
    """The stack from here out to the user's call of Fusery."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    while not frames[-1].f_code.co_filename.startswith(ownership.OURS):
        frames.pop()
    return frames


def _spans() -> list[_Span]:
    return [_Span.of(frame) for frame in _frames() if ownership.is_copy(frame)]


def is_for_a_debugger() -> bool:
    modules = (str(dict.get(frame.f_globals, "__name__")) for frame in _frames())
    return any(module.partition(".")[0] in _DEBUGGERS for module in modules)


class Texts:
    def __init__(self) -> None:
        self.made: list[tuple[list[_Span], Callable[[], None]]] = []

    def add(self, settle: Callable[[], None]) -> None:
        """Text is being made. `settle` guards its value, or refuses it."""
        self.made.append((_spans(), settle))

    def shown(self) -> None:
        """The user's present call only shows its arguments: forget the text that was made in it."""
        for call in _spans()[:1]:
            self.made = [text for text in self.made if not any(map(call.holds, text[0]))]

    def settle(self, since: int = 0) -> None:
        for _, settle in self.made[since:]:
            settle()
