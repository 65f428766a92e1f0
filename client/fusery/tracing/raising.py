"""The exceptions that a traced function raises in some calls only."""

import copy
import math
from typing import NoReturn

from fusery.array.memory import ArrayMemory
from fusery.errors import OutOfRangeError, RaisedError
from fusery.graph import Node, ops
from fusery.graph.node import origin
from fusery.graph.primitives import Assert, Constant
from fusery.sizes import largest


class Failures:
    def __init__(self) -> None:
        self.memory = ArrayMemory(ops.constant(0))  # the number of the first that a call met
        self.memory.born = 0
        self._errors: dict[tuple[str, str], Exception] = {}  # by the graph's message and line

    def number_of(self, error: Exception, where: str) -> int:
        """The graph, which a service sees, holds the class of an exception and not its text."""
        message = f"the function raises {type(error).__name__}"
        for number, ((text, line), other) in enumerate(self._errors.items(), 1):
            if text.startswith(message) and line == where:
                if str(other) == str(error):
                    return number
                message = f"{text.partition(',')[0]}, in case {number + 1}"
        self._errors[message, where] = error.with_traceback(None)
        return len(self._errors)

    @property
    def may_happen(self) -> bool:
        return self.memory.value.op != Constant.of(0)

    def is_fine(self) -> Node | None:
        """Whether nothing has failed, or None if nothing can have."""
        return ops.compare("eq", self.memory.value, 0) if self.may_happen else None

    def attach(self, outputs: list[Node], apart: bool) -> None:
        """Have the program raise what it met: in an output `apart`, or else in its smallest."""
        if not self.may_happen:
            return
        holds = ops.constant(True)
        for number, ((message, where), error) in enumerate(self._errors.items(), 1):
            code = (OutOfRangeError if isinstance(error, IndexError) else RaisedError).code
            with origin(where):
                holds &= Assert(code, message)(ops.compare("ne", self.memory.value, number))
        if apart:
            outputs.append(holds)
        else:
            sizes = [largest(x.spec.size) or math.inf for x in outputs]
            index = sizes.index(min(sizes))
            outputs[index] = ops.select(holds, outputs[index], 0)

    def raise_own(self, reported: RaisedError | OutOfRangeError) -> NoReturn:
        """The function's own exception in place of the graph's."""
        error = self._errors.get((reported.message, reported.where or ""))
        if error is None:
            raise reported
        try:
            error = copy.copy(error)
        except TypeError:  # its class takes other arguments than it keeps
            raise error.with_traceback(None) from None
        error.__notes__ = [*getattr(error, "__notes__", ()), f"raised at {reported.where}"]
        raise error from None
