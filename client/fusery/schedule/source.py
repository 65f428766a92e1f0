"""A script as its author gave it, and as it crosses HTTP."""

import base64
import binascii
from dataclasses import dataclass
from typing import Any

from fusery.errors import ScheduleError
from fusery.schedule.choices import MAIN

BYTECODE_MAGIC = b"ML\xefR"
MAX_BYTES = 1 << 20
TUNED = "tuned"  # in place of a script: the best choices that the registry knows

# Matches nothing, so every kernel keeps its built-in schedule.
EMPTY = f"""module attributes {{transform.with_named_sequence}} {{
  transform.named_sequence @{MAIN}(%root: !transform.any_op {{transform.readonly}}) {{
    transform.yield
  }}
}}"""


@dataclass(frozen=True)
class ScriptSource:
    content: str | bytes  # text or bytecode
    sequence: str = MAIN
    name: str = "schedule"  # stands for it in locations

    def __post_init__(self) -> None:
        if len(self.content) > MAX_BYTES:
            raise ScheduleError(f"a schedule may have {MAX_BYTES} bytes, not {len(self.content)}")

    def to_data(self) -> dict[str, str]:
        data = {"sequence": self.sequence, "name": self.name}
        if isinstance(self.content, str):
            return {"text": self.content, **data}
        return {"bytecode": base64.b64encode(self.content).decode(), **data}

    @staticmethod
    def from_data(data: Any) -> "ScriptSource":
        """Read `to_data`'s form, or the text alone."""
        fields = {"text": data} if isinstance(data, str) else data
        if isinstance(fields, dict) and all(isinstance(value, str) for value in fields.values()):
            naming = fields.get("sequence", MAIN), fields.get("name", "schedule")
            if "text" in fields:
                return ScriptSource(clean(fields["text"]), *naming)
            if "bytecode" in fields:
                try:
                    return ScriptSource(clean(base64.b64decode(fields["bytecode"])), *naming)
                except binascii.Error:
                    raise ScheduleError("the schedule's bytecode is not base64") from None
        raise ScheduleError('a schedule is "tuned", {"text": ...} or {"bytecode": ...}')


def clean(content: str | bytes) -> str | bytes:
    """Bytecode as it is, and text without the marks that editors leave."""
    if isinstance(content, bytes):
        if content.startswith(BYTECODE_MAGIC):
            return content
        try:
            wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
            content = content.decode("utf-16" if wide else "utf-8")
        except UnicodeDecodeError:
            raise ScheduleError("the schedule is neither text nor MLIR bytecode") from None
    return content.removeprefix("\ufeff").replace("\r\n", "\n")
