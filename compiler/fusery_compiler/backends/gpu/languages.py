"""The little in which CUDA C++ and OpenCL C differ, beyond what their preludes hide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib import resources
from itertools import accumulate
from typing import NamedTuple

from fusery_compiler.backends.gpu.hardware import THREADS, steps


class SharedArray(NamedTuple):
    element: str
    name: str
    length: int
    nbytes: int
    is_reused: bool


@cache
def prelude(suffix: str) -> str:
    """What must precede kernels in a `cu` or a `cl` file."""
    folder = resources.files(__package__)
    return "\n".join((folder / name).read_text() for name in (f"prelude.{suffix}", "common.h"))


class Language(ABC):
    # The functions whose built-in versions may be more than 4 ulp off, and that we bring ourselves.
    own_functions: frozenset[str] = frozenset()
    double_check: tuple[str, ...] = ()  # lines that precede a kernel which uses float64

    @abstractmethod
    def opening(self, symbol: str, operands: Sequence[tuple[str, str]]) -> list[str]:
        """The start of a kernel, after which each (element type, name) is a pointer."""

    def declarations(self, arrays: Sequence[SharedArray]) -> list[str]:
        """The lines that follow the opening."""
        return [
            f"  SHARED {'REUSED ' * x.is_reused}{x.element} {x.name}[{x.length}];" for x in arrays
        ]

    @abstractmethod
    def function(self, name: str, type: str) -> str:
        """The name of a function of C's math.h, for `float` or `double`."""

    @abstractmethod
    def vector(self, element: str, count: int) -> str: ...

    @abstractmethod
    def lane(self, vector: str, index: int) -> str: ...

    @abstractmethod
    def packed(self, type: str, lanes: Sequence[str]) -> str: ...

    @abstractmethod
    def pointer(self, type: str, is_shared: bool) -> str: ...


class Cuda(Language):
    MOST_DECLARED, ALIGNMENT = 48 * 1024, 128  # in bytes of shared memory
    launch_bytes = 0  # of shared memory that a launch of the kernel must ask for

    def declarations(self, arrays: Sequence[SharedArray]) -> list[str]:
        sizes = [steps(x.nbytes, self.ALIGNMENT) * self.ALIGNMENT for x in arrays]
        if sum(sizes) <= self.MOST_DECLARED:
            return super().declarations(arrays)
        self.launch_bytes = sum(sizes)
        return ["  extern SHARED uchar shared[];"] + [
            f"  {x.element} *{x.name} = ({x.element} *)(shared + {start});"
            for x, start in zip(arrays, accumulate(sizes, initial=0))
        ]

    def opening(self, symbol: str, operands: Sequence[tuple[str, str]]) -> list[str]:
        parameters = ", ".join(f"{element} *{name}" for element, name in operands)
        bounds = f"__launch_bounds__({THREADS}, RESIDENT_BLOCKS)"
        return [f'extern "C" __global__ {bounds}', f"void {symbol}({parameters}) {{"]

    def function(self, name: str, type: str) -> str:
        return f"{name}f" if type == "float" else name

    def vector(self, element: str, count: int) -> str:
        return f"Lanes<{element}, {count}>"

    def lane(self, vector: str, index: int) -> str:
        return f"{vector}.at[{index}]"

    def packed(self, type: str, lanes: Sequence[str]) -> str:
        return f"{type}{{{{{', '.join(lanes)}}}}}"

    def pointer(self, type: str, is_shared: bool) -> str:
        return f"{type} *"


class OpenCL(Language):
    own_functions = frozenset(
        f"math.{name}" for name in ("atan", "atan2", "atanh", "erf", "log1p", "tanh")
    )
    double_check = (
        "#ifndef cl_khr_fp64",
        '#error "the program uses float64, which this device lacks"',
        "#endif",
    )

    def opening(self, symbol: str, operands: Sequence[tuple[str, str]]) -> list[str]:
        lines = [f"__kernel __attribute__((reqd_work_group_size({THREADS}, 1, 1)))"]
        lines.append(f"void {symbol}(OPERANDS) {{")
        for number, (element, name) in enumerate(operands):
            pointer = self.pointer(element, is_shared=False)
            lines.append(f"  {pointer}{name} = ({pointer})OPERAND({number});")
        return lines

    def function(self, name: str, type: str) -> str:
        return name

    def vector(self, element: str, count: int) -> str:
        return f"{element}{count}"

    def lane(self, vector: str, index: int) -> str:
        return f"{vector}.s{index:x}"

    def packed(self, type: str, lanes: Sequence[str]) -> str:
        return f"({type})({', '.join(lanes)})"

    def pointer(self, type: str, is_shared: bool) -> str:
        return f"{'__local' if is_shared else '__global'} {type} *"
