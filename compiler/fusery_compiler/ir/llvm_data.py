"""Constant data in LLVM IR."""

from collections.abc import Sequence

from fusery_compiler.ir.plan import ALIGNMENT


def structure(fields: Sequence[str]) -> str:
    """The type and value of a structure of these typed values."""
    types = ", ".join(field.split()[0] for field in fields)
    return f"{{ {types} }} {{ {', '.join(fields)} }}, align 8"


def byte_array(name: str, data: bytes) -> str:
    escaped = "\\" + data.hex("\\") if data else ""
    return f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align {ALIGNMENT}'
