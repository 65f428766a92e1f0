"""Plans and compiled kernels as versioned JSON, for workers to hand to each other."""

import base64
from dataclasses import astuple
from typing import Any

from fusery.documents import canonical_json, check_version, parse_json, reading
from fusery.formats.artifact import Assertion
from fusery.graph import Spec
from fusery.graph.graph import dims_from_data
from fusery.sizes import Condition, Dim, text
from fusery_compiler.ir.plan import (
    Check,
    CompiledKernel,
    Connect,
    Jump,
    Launch,
    Location,
    Plan,
    Require,
    Step,
    Transfer,
    locations_of,
)

PLAN_FORMAT, KERNEL_FORMAT, VERSION = "fusery.plan", "fusery.kernel", 3


def encode_plan(plan: Plan) -> bytes:
    fields = vars(plan) | {
        "inputs": [spec.to_data() for spec in plan.inputs],
        "outputs": [spec.to_data() for spec in plan.outputs],
        "kernels": list(plan.kernels.items()),  # a list keeps their order
        "prepare": [_encode_step(step) for step in plan.prepare],
        "run": [_encode_step(step) for step in plan.run],
        "constants": base64.b64encode(plan.constants).decode(),
        "given_dims": list(map(text.to_data, plan.given_dims)),
        "defined_dims": list(map(text.to_data, plan.defined_dims)),
        "largest_buffers": list(map(text.to_data, plan.largest_buffers)),
    }
    if not plan.decisions:
        del fields["decisions"]
    steps = (*plan.prepare, *plan.run)
    has_bodies = any(isinstance(step, Jump) or getattr(step, "origin", "") for step in steps)
    return _document(PLAN_FORMAT, fields, 3 if has_bodies else 2)


def decode_plan(data: bytes) -> Plan:
    with reading("the plan"):
        fields = _fields(PLAN_FORMAT, data)
        fields.update(
            inputs=tuple(map(Spec.from_data, fields["inputs"])),
            weights=tuple(fields["weights"]),
            outputs=tuple(map(Spec.from_data, fields["outputs"])),
            donated=tuple(map(tuple, fields["donated"])),
            kernels=dict(fields["kernels"]),
            prepare=tuple(map(_decode_step, fields["prepare"])),
            run=tuple(map(_decode_step, fields["run"])),
            constants=base64.b64decode(fields["constants"]),
            given_dims=dims_from_data(fields.get("given_dims", [])),
            defined_dims=dims_from_data(fields.get("defined_dims", [])),
            largest_buffers=tuple(map(text.from_data, fields.get("largest_buffers", []))),
        )
        return Plan(**fields)


def encode_kernel(kernel: CompiledKernel) -> bytes:
    return _document(KERNEL_FORMAT, vars(kernel) | {"code": base64.b64encode(kernel.code).decode()})


def decode_kernel(data: bytes) -> CompiledKernel:
    with reading("the kernel"):
        fields = _fields(KERNEL_FORMAT, data)
        fields.update(code=base64.b64decode(fields["code"]))
        return CompiledKernel(**fields)


def _document(name: str, fields: dict[str, Any], version: int = 2) -> bytes:
    return canonical_json({"format": name, "version": version, "fields": fields})


def _fields(name: str, document: bytes) -> dict[str, Any]:
    data = parse_json(document, name)
    check_version(data, name, VERSION)
    return dict(data["fields"])


def _encode_step(step: Step) -> list[Any]:
    fields: dict[str, Any] = {}
    match step:
        case Launch():
            fields = vars(step)
        case Check():
            fields = {"size": text.to_data(step.size), "slots": step.slots}
        case Require(_, Dim() as dim):
            fields = {"dim": text.to_data(dim)}
        case Require(_, Condition() as condition):
            fields = {"condition": condition.to_data()}
        case Require(_, Assertion() as assertion):
            fields = {"assertion": assertion}
        case Jump():
            fields = vars(step)
    if isinstance(step, Check | Require) and step.origin:
        fields["origin"] = step.origin
    operands = [astuple(location) for location, _ in locations_of(step)]
    return [type(step).__name__.lower(), fields | {"operands": operands}]


def _decode_step(data: Any) -> Step:
    kind, fields = data
    operands = tuple(Location(*location) for location in fields["operands"])
    origin = fields.get("origin", "")
    match kind:
        case "jump":
            return Jump(fields["kind"], operands, fields["target"])
        case "connect":
            return Connect(*operands)
        case "transfer":
            return Transfer(*operands)
        case "check":
            return Check(operands, text.from_data(fields["size"]), tuple(fields["slots"]), origin)
        case "require" if "dim" in fields:
            return Require(operands, dims_from_data([fields["dim"]])[0], origin)
        case "require" if "assertion" in fields:
            return Require(operands, Assertion(*fields["assertion"]))
        case "require":
            return Require(operands, Condition.from_data(fields["condition"]), origin)
    return Launch(**fields | {"operands": operands, "written": tuple(fields["written"])})
