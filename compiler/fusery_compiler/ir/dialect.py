"""The `fusery` MLIR dialect: the form in which a kernel is hashed, stored and sent to a back end.

Its elementwise ops are generated from the primitive table. Each takes and gives tensors of the
shape of its stage, and the op that ends a stage writes one of them to a buffer. What is open is
a `?` in a type, and text in an attribute, in terms of the dims that `dim` ops read.
"""

import dataclasses
import hashlib
import inspect
import re
from typing import Any, get_args

from mlir import ir
from mlir.dialects import irdl

from fusery.errors import CompileError
from fusery.graph import Node, Spec, origin, serialize, topological
from fusery.graph.node import PRIMITIVES
from fusery.graph.primitives import Constant, Elementwise
from fusery.graph.spec import REAL_DTYPES, SHORT_NAMES, DType, Shape
from fusery.sizes import Dim, is_open, text
from fusery_compiler.ir.context import kept_context
from fusery_compiler.ir.emitter import Emitter, Value, declared, names, shaped, types
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Kernel, Kind, Load, Stage, load
from fusery_compiler.ir.layout import Layout

_TYPES = {
    dtype: "i1" if name == "bool" else {"i": "s" + name, "u": "ui" + name[1:]}.get(name[0], name)
    for dtype, name in SHORT_NAMES.items()
    if dtype in REAL_DTYPES
}
_DTYPES = {name: dtype for dtype, name in _TYPES.items()}
_MAY_BE_OPEN = ("grid", "operands", "sizes", "offset", "strides")


def _signatures() -> dict[str, tuple[list[str], dict[str, Any], str | None]]:
    """For each op: the kinds of its operands, the types of its attributes, and its result."""
    address = {"offset": int, "strides": Shape}
    stage = address | {"serial": int, "fn": str, "panel": int, "packs": int}
    table: dict[str, tuple[list[str], dict[str, Any], str | None]] = {
        "dim": (["memref"], {"name": str, "min": int, "max": int, "offset": int}, None),
        "local": ([], {}, "memref"),
        "constant": ([], {"bits": str}, "tensor"),
        "count": ([], address, "tensor"),
        "load": (["memref"], address, "tensor"),
        "gather": (["memref", "tensor"], address, "tensor"),
    }
    for kind in get_args(Kind):
        table[kind] = (["memref", "tensor"] + ["tensor"] * (kind == "scatter"), stage, None)
    for tag, primitive in PRIMITIVES.items():
        if issubclass(primitive, Elementwise):
            arity = len(inspect.signature(primitive.infer).parameters) - 1
            fields = {field.name: str for field in dataclasses.fields(primitive)}  # type: ignore[arg-type]
            table[tag] = (["tensor"] * arity, fields, "tensor")
    return table


def definition() -> str:
    """The dialect in IRDL."""
    emit = Emitter()

    def constraint(base: str) -> Value:
        return emit.value(f'irdl.base "{base}"', "!irdl.attribute")

    def attribute(name: str, kind: Any) -> Value:
        if name in _MAY_BE_OPEN:
            return emit.value("irdl.any", "!irdl.attribute")
        return constraint("#builtin.integer" if kind is int else "#builtin.string")

    with emit.region("irdl.dialect @fusery"):
        for name, (operands, attributes, result) in _signatures().items():
            with emit.region(f"irdl.operation @{name}"):
                listed = [f"x{i}: {constraint(f'!builtin.{x}')}" for i, x in enumerate(operands)]
                emit.line(f"irdl.operands({', '.join(listed)})")
                if attributes:
                    listed = [
                        f'"{key}" = {attribute(key, kind)}' for key, kind in attributes.items()
                    ]
                    emit.line(f"irdl.attributes {{{', '.join(listed)}}}")
                if result:
                    emit.line(f"irdl.results(result: {constraint(f'!builtin.{result}')})")
    return str(emit)


def _attribute(value: int | str | Shape) -> str:
    if isinstance(value, tuple) and any(map(is_open, value)):
        return _attribute(" ".join(f"{size};" for size in value))
    if isinstance(value, tuple):
        return f"array<i64: {', '.join(map(str, value))}>" if value else "array<i64>"
    return f'"{value}"' if isinstance(value, str) or is_open(value) else str(value)


def _shaped(kind: str, shape: Shape, dtype: DType) -> str:
    return shaped(kind, shape, _TYPES[dtype])


def _if_open(**attributes: Shape) -> dict[str, Shape]:
    """Those that a type cannot tell."""
    return {name: sizes for name, sizes in attributes.items() if any(map(is_open, sizes))}


def write(kernel: Kernel) -> str:
    emit = Emitter()
    if kernel.dims:
        kernel = kernel.at({d: Dim(f"s{i}", d.max, d.min) for i, d in enumerate(kernel.dims)})

    def op(name: str, operands: list[Value], result: str | None, /, **attributes: Any) -> Value:
        listed = ", ".join(f"{key} = {_attribute(value)}" for key, value in attributes.items())
        call = f'"fusery.{name}"({names(operands)}) {{{listed}}} : ({types(operands)}) -> '
        if result:
            return emit.value(call + result, result)
        emit.line(call + "()")
        return operands[0]

    def address(access: Access) -> dict[str, Any]:
        return {"offset": access.offset, "strides": access.strides}

    def expression(node: Node, operands: list[Value], type: str) -> Value:
        match node.op:
            case Constant(_, data):
                return op("constant", [], type, bits=data.hex())
            case Load(access) if access.buffer is IOTA:
                return op("count", [], type, **address(access))
            case Load(access):
                name = "gather" if operands else "load"
                return op(name, [buffers[access.buffer], *operands], type, **address(access))
        return op(node.op.tag, operands, type, **serialize.attributes(node.op))

    buffers = {b: emit.fresh(_shaped("memref", (b.size,), b.dtype)) for b in kernel.operands}
    arguments = declared(list(buffers.values()))
    where = f"device = {_attribute(kernel.device)}, grid = {_attribute(kernel.grid)}"
    for name, sizes in _if_open(operands=tuple(b.size for b in kernel.operands)).items():
        where += f", {name} = {_attribute(sizes)}"
    with emit.region(f"func.func @kernel({arguments}) attributes {{{where}}}"):
        for dim, at in kernel.dims.items():
            op(
                "dim",
                [buffers[at.buffer]],
                None,
                name=dim.name,
                min=dim.min,
                max=dim.max,
                offset=at.offset,
            )
        for b in kernel.buffers:
            if b in kernel.locals:
                buffers[b] = op(
                    "local", [], _shaped("memref", (b.size,), b.dtype), **_if_open(sizes=(b.size,))
                )
        for stage in kernel.stages:
            values: dict[Node, Value] = {}
            made: dict[object, Value] = {}
            for node in topological(stage.bodies):
                operands = [values[x] for x in node.operands]
                if (key := (node.op, *operands)) not in made:
                    made[key] = expression(
                        node, operands, _shaped("tensor", stage.sizes, node.dtype)
                    )
                values[node] = made[key]
            operands = [buffers[stage.target.buffer], *(values[x] for x in stage.bodies)]
            how = {"serial": stage.serial, "fn": stage.fn, "panel": stage.panel}
            how |= {"packs": int(stage.packs)} | ({"bits": stage.bits} if stage.bits else {})
            op(
                stage.kind,
                operands,
                None,
                **address(stage.target),
                **how,
                **_if_open(sizes=stage.sizes),
            )
        emit.line("return")
    return str(emit)


def symbol_of(source: str) -> str:
    return f"k_{hashlib.sha256(source.encode()).hexdigest()[:24]}"


def device_of(source: str) -> str:
    """Where a kernel runs, which decides the back end that reads the rest of it."""
    if found := re.search(r'attributes \{device = "([^"]+)"', source):
        return found[1]
    raise CompileError("a kernel has no device")


def _load() -> None:
    irdl.load_dialects(ir.Module.parse(definition()))


def read(source: str) -> Kernel:
    """Parse and verify a kernel."""
    with kept_context(_load), origin(""):
        module = ir.Module.parse(source)
        function = module.body.operations[0]
        block = function.regions[0].blocks[0]
        device = device_of(source)
        operations = _operations(function)
        declarations = [_attributes(op, {}) for op in operations if op.name == "fusery.dim"]
        dims = {each["name"]: Dim(each["name"], each["max"], each["min"]) for each in declarations}
        header = _attributes(function, dims)
        lengths = header.get("operands") or [each.type.shape[0] for each in block.arguments]
        values: dict[Any, Any] = {x: Buffer(n, _dtype(x)) for x, n in zip(block.arguments, lengths)}
        stages, private, places = [], set(), {}
        for op in operations:
            name = op.name.removeprefix("fusery.")
            operands = [values[x] for x in op.operands]
            attributes = _attributes(op, dims)
            if name == "dim":
                places[dims[attributes["name"]]] = Access(operands[0], attributes["offset"], ())
            elif name == "local":
                (size,) = attributes.get("sizes", op.result.type.shape)
                values[op.result] = Buffer(size, _dtype(op.result))
                private.add(values[op.result])
            elif op.results:
                values[op.result] = _node(name, operands, attributes, _dtype(op.result))
            else:
                buffer, body, *shift = operands
                target = Access(buffer, attributes.pop("offset"), attributes.pop("strides"))
                sizes = tuple(attributes.pop("sizes", op.operands[1].type.shape))
                attributes["packs"] = bool(attributes["packs"])
                attributes |= {"shift": next(iter(shift), None), "device": device}
                stages.append(_with_layout(Stage(name, sizes, body, target, **attributes)))
        return Kernel(header["grid"], tuple(stages), frozenset(private), places)


def _operations(function: Any) -> list[Any]:
    """By a walk, since iterating over a block tries to import a class for each op of ours."""
    found = []

    def visit(op: Any) -> Any:
        if op.name.startswith("fusery."):
            found.append(op)
        return ir.WalkResult.ADVANCE

    function.operation.walk(visit)
    return found


def _with_layout(stage: Stage) -> Stage:
    """The text gives a layout's depth as b's stride along the columns, which otherwise is 1,
    unless b lies along the depth."""
    if not stage.panel or stage.packs or stage.bits or stage.column_axis is None:
        return stage
    b = stage.factors[1]
    layout = Layout(stage.panel, b.strides[stage.column_axis], b.buffer.dtype)
    is_in_place = 1 in (layout.depth, b.strides[-1])
    return stage if is_in_place else dataclasses.replace(stage, layout=layout)


def _attributes(op: Any, dims: dict[str, Dim]) -> dict[str, Any]:
    def value(name: str, attribute: Any) -> Any:
        if isinstance(attribute, ir.DenseI64ArrayAttr):
            return tuple(attribute)
        if name not in _MAY_BE_OPEN or not isinstance(attribute, ir.StringAttr):
            return attribute.value
        *sizes, last = attribute.value.split(";")
        return tuple(text.parse(size, dims) for size in sizes) or text.parse(last, dims)

    return {name: value(name, op.attributes[name]) for name in op.attributes}


def _dtype(value: Any) -> DType:
    return _DTYPES[str(value.type.element_type)]


def _node(name: str, operands: list[Any], attributes: dict[str, Any], dtype: DType) -> Node:
    match name:
        case "constant":
            return Constant(Spec((), dtype), bytes.fromhex(attributes["bits"]))()
        case "count":
            return load(Access(IOTA, **attributes))
        case "load" | "gather":
            return load(Access(operands[0], **attributes), *operands[1:])
    return serialize.decode_primitive(name, attributes)(*operands)
