"""What a thin client asks about a script. Requests and answers are JSON values."""

import base64
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from mlir import ir

from fusery.errors import ArgumentError, ScheduleError
from fusery.schedule.source import ScriptSource
from fusery_compiler.ir.context import failure, mlir_context, plain
from fusery_compiler.transform import policy, scope
from fusery_compiler.transform.interpreter import apply
from fusery_compiler.transform.script import Script

Data: TypeAlias = Mapping[str, Any]
MAX_CANDIDATES = 20_000


def read(data: Any) -> Script:
    """A schedule as it comes in a request, in the current context."""
    source = ScriptSource.from_data(data)
    return Script(source.content, source.sequence, source.name)


def answer(request: Data) -> Data:
    query = _QUERIES.get(str(request.get("query")))
    if query is None:
        raise ArgumentError(f"a query is one of {', '.join(_QUERIES)}")
    with mlir_context():
        return query(read(request.get("schedule")), request)


def _describe(script: Script, request: Data) -> Data:
    return {
        "text": script.text,
        "bytecode": base64.b64encode(script.bytecode).decode(),
        "digest": script.digest,
        "choices": [choice.to_data() for choice in script.choices()],
        "constraints": [constraint.to_data() for constraint in script.constraints()],
    }


def _enumerate(script: Script, request: Data) -> Data:
    most = _field(request, "max_candidates", int, MAX_CANDIDATES + 1)
    candidates = script.enumerate(max(0, min(most, MAX_CANDIDATES + 1)))
    if len(candidates) > MAX_CANDIDATES:
        raise ScheduleError(
            f"the schedule has more than {MAX_CANDIDATES} candidates",
            hint=f"pass max_candidates, up to {MAX_CANDIDATES}",
        )
    return {"candidates": [list(each.items()) for each in candidates]}  # pairs keep their order


def _resolve(script: Script, request: Data) -> Data:
    selections = _field(request, "selections", dict, {})
    resolved = script.resolve(selections, solved=_field(request, "solved", bool, False))
    return {**_describe(resolved, request), "selections": list(resolved.selections.items())}


def _assign(script: Script, request: Data) -> Data:
    """Write selections into the script kernel by kernel."""
    chosen = _field(request, "selections", dict, {})
    if not all(isinstance(each, dict) for each in chosen.values()):
        raise ArgumentError("selections must give a dictionary for each kernel")
    target = _field(request, "only", str, None)
    script = scope.with_selections(script, chosen, target)
    return _describe(scope.with_decisions(script, _field(request, "decisions", dict, {})), request)


def _apply(script: Script, request: Data) -> Data:
    resolved = policy.vetted(script, {})
    try:
        payload = ir.Module.parse(_field(request, "payload", str, ""))
    except ir.MLIRError as error:
        diagnostics = [plain(diagnostic) for diagnostic in error.error_diagnostics]
        reason = failure(ScheduleError, "the payload is not valid MLIR", diagnostics)
        raise ArgumentError(reason.message, details=reason.details) from None
    names = "expensive_checks", "single_top_level_op"
    with policy.time_limit():
        apply(resolved, payload, **{name: _field(request, name, bool, True) for name in names})
    policy.check_operations(payload.operation)
    return {"payload": str(payload)}


def _field(request: Data, name: str, kind: type, default: Any) -> Any:
    value = request.get(name)
    if value is not None and not isinstance(value, kind):
        raise ArgumentError(f"{name} must be of type {kind.__name__}, not {value!r:.60}")
    return default if value is None else value


_QUERIES: dict[str, Callable[[Script, Data], Data]] = {
    "describe": _describe,
    "enumerate": _enumerate,
    "resolve": _resolve,
    "assign": _assign,
    "apply": _apply,
}
