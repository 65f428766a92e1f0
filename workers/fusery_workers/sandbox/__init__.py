"""Runs the compiler in disposable child processes, since MLIR can abort, hang or eat all memory."""

from fusery_workers.sandbox.caller import Child, Crash, Limits, Sandbox
from fusery_workers.sandbox.messages import Call

__all__ = ["Call", "Child", "Crash", "Limits", "Sandbox"]
