"""Plans and compiled kernels as versioned JSON, for workers to hand to each other."""

import base64
from typing import Any

from fusery.documents import canonical_json, check_version, parse_json, reading
from fusery.graph import Spec
from fusery_compiler.ir.plan import (
    Check,
    CompiledKernel,
    Connect,
    Launch,
    Location,
    Plan,
    Step,
    Transfer,
)

PLAN_FORMAT, KERNEL_FORMAT, VERSION = "fusery.plan", "fusery.kernel", 1


def encode_plan(plan: Plan) -> bytes:
    fields = vars(plan) | {
        "inputs": [spec.to_data() for spec in plan.inputs],
        "outputs": [spec.to_data() for spec in plan.outputs],
        "kernels": list(plan.kernels.items()),  # a list keeps their order
        "prepare": [_encode_step(step) for step in plan.prepare],
        "run": [_encode_step(step) for step in plan.run],
        "constants": base64.b64encode(plan.constants).decode(),
    }
    return _document(PLAN_FORMAT, fields)


def decode_plan(text: bytes) -> Plan:
    with reading("the plan"):
        fields = _fields(PLAN_FORMAT, text)
        fields.update(
            inputs=tuple(map(Spec.from_data, fields["inputs"])),
            weights=tuple(fields["weights"]),
            outputs=tuple(map(Spec.from_data, fields["outputs"])),
            donated=tuple(map(tuple, fields["donated"])),
            kernels=dict(fields["kernels"]),
            prepare=tuple(map(_decode_step, fields["prepare"])),
            run=tuple(map(_decode_step, fields["run"])),
            constants=base64.b64decode(fields["constants"]),
        )
        return Plan(**fields)


def encode_kernel(kernel: CompiledKernel) -> bytes:
    return _document(KERNEL_FORMAT, vars(kernel) | {"code": base64.b64encode(kernel.code).decode()})


def decode_kernel(text: bytes) -> CompiledKernel:
    with reading("the kernel"):
        fields = _fields(KERNEL_FORMAT, text)
        fields.update(code=base64.b64decode(fields["code"]))
        return CompiledKernel(**fields)


def _document(name: str, fields: dict[str, Any]) -> bytes:
    return canonical_json({"format": name, "version": VERSION, "fields": fields})


def _fields(name: str, text: bytes) -> dict[str, Any]:
    data = parse_json(text, name)
    check_version(data, name, VERSION)
    return dict(data["fields"])


def _encode_location(location: Location) -> list[Any]:
    return [location.space, location.index, location.nbytes, location.skipped]


def _encode_step(step: Step) -> list[Any]:
    match step:
        case Launch():
            operands = [_encode_location(location) for location in step.operands]
            return ["launch", vars(step) | {"operands": operands}]
        case Check():
            lowest, highest = _encode_location(step.lowest), _encode_location(step.highest)
            return ["check", vars(step) | {"lowest": lowest, "highest": highest}]
        case Connect():
            return ["connect", _encode_location(step.session)]
        case Transfer():
            return ["transfer", [_encode_location(step.source), _encode_location(step.target)]]


def _decode_step(data: Any) -> Step:
    kind, fields = data
    if kind == "connect":
        return Connect(Location(*fields))
    if kind == "transfer":
        return Transfer(*(Location(*location) for location in fields))
    if kind == "check":
        lowest, highest = Location(*fields["lowest"]), Location(*fields["highest"])
        return Check(lowest, highest, fields["size"], tuple(fields["slots"]))
    operands = tuple(Location(*location) for location in fields["operands"])
    return Launch(**fields | {"operands": operands, "written": tuple(fields["written"])})
