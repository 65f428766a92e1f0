"""Transform-dialect scripts: read one, list and make its choices, and apply it to a payload.

with mlir_context():
    payload = ir.Module.parse(text)
    apply(Script(source).resolve({"tile": 8}), payload)
"""

from fusery_compiler.ir.context import mlir_context
from fusery_compiler.transform.interpreter import apply
from fusery_compiler.transform.script import Script

__all__ = ["Script", "apply", "mlir_context"]
