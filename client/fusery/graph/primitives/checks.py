"""Checks that the type rules share."""

from collections.abc import Collection

from fusery.errors import DTypeError, GraphError, ShapeError, UnsupportedError, VersionError
from fusery.graph.spec import Spec
from fusery.sizes import is_open

_KIND_NAMES = {"b": "bool", "i": "signed integer", "u": "unsigned integer", "f": "float"}


def known(fn: str, names: Collection[str], family: str) -> None:
    if fn not in names:
        raise VersionError(
            f"this version of Fusery has no {family} function '{fn}'",
            hint=f"upgrade it, or use one of {', '.join(names)}",
        )


def kinds(what: str, x: Spec, allowed: str) -> None:
    if x.kind == "c" and "c" not in allowed:
        hint = "apply it to their abs(), .real or .imag"
        raise UnsupportedError(f"{what} is not supported on complex numbers", hint=hint)
    if x.kind not in allowed:
        names = " or ".join(_KIND_NAMES[kind] for kind in allowed if kind != "c")
        raise DTypeError(f"{what} takes {names} values, not {x}", hint="cast it first")


def same_dtype(what: str, *operands: Spec) -> None:
    if any(x.dtype != operands[0].dtype for x in operands):
        listed = " and ".join(map(str, operands))
        raise DTypeError(f"{what} needs one dtype, not {listed}", hint="cast one of them")


def same_shape(what: str, *operands: Spec) -> None:
    if any(x.shape != operands[0].shape for x in operands):
        listed = " and ".join(map(str, operands))
        raise ShapeError(f"{what} needs one shape, not {listed}", hint="broadcast them first")


def axis(what: str, x: Spec, index: int) -> None:
    if not 0 <= index < x.ndim:
        raise ShapeError(f"{what}: {x} has no axis {index}")


def lengths(what: str, count: int, **attributes: tuple[int, ...]) -> None:
    for name, values in attributes.items():
        if len(values) != count:
            raise ShapeError(f"{what} needs {count} {name}, not {values}")


def positive(what: str, **attributes: tuple[int, ...]) -> None:
    for name, values in attributes.items():
        if any(is_open(value) or value < 1 for value in values):
            raise GraphError(f"{what} needs fixed, positive {name}, not {values}")
