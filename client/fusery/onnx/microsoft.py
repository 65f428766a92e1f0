"""The table of the operators of ONNX Runtime's own domain that have rules.

The `onnx` package has no schemas for them, so each is made from its rule's signature.
"""

import inspect
from collections.abc import Callable
from typing import Any, get_args

from onnx import defs, helper

from fusery.errors import UnsupportedError
from fusery.onnx.call import R
from fusery.onnx.schemas import Operator

DOMAIN = "com.microsoft"
OPERATORS: dict[str, Operator] = {}

_Schema = defs.OpSchema
_TYPES = {int: _Schema.AttrType.INT, float: _Schema.AttrType.FLOAT, list: _Schema.AttrType.INTS}
_TYPES |= {list[float]: _Schema.AttrType.FLOATS, list[str]: _Schema.AttrType.STRINGS}


def rule(name: str, **attributes: Any) -> Callable[[R], R]:
    """Enter a rule, with each attribute's default, or else its type. A `list` is of integers."""

    def enter(function: R) -> R:
        _, *operands = inspect.signature(function).parameters.values()
        inputs = [_input(operand) for operand in operands]
        declared = [_attribute(*each) for each in attributes.items()]
        schema = _Schema(name, DOMAIN, 1, inputs=inputs, attributes=declared)
        OPERATORS[name] = Operator(schema, function)
        return function

    return enter


def operator(name: str) -> Operator:
    if name not in OPERATORS:
        raise UnsupportedError("Fusery has only some of ONNX Runtime's own operators")
    return OPERATORS[name]


def _input(operand: inspect.Parameter) -> Any:
    options = _Schema.FormalParameterOption
    option = options.Optional if type(None) in get_args(operand.annotation) else options.Single
    if operand.kind is operand.VAR_POSITIONAL:
        option = options.Variadic
    return _Schema.FormalParameter(operand.name, "tensor(float)", param_option=option)


def _attribute(name: str, default: Any) -> Any:
    if default in _TYPES:
        return _Schema.Attribute(name, _TYPES[default], required=False)
    return _Schema.Attribute(name, helper.make_attribute(name, default))
