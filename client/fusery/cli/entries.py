"""Entries of the audit log, and times, as a terminal shows and takes them."""

import json
import math
from argparse import ArgumentTypeError
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from fusery.documents import Data

_COMMON = ("number", "time", "who", "action", "previous", "digest")
_SHORT = 12


def moment(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp()
    raise ArgumentTypeError(
        f"expected a time such as 2026-03-01T09:30Z, or seconds since the epoch, not '{text}'"
    )


def describe(entry: Data) -> str:
    """One line. Whatever a user wrote is shown without its control characters."""
    # Rounded up, so that `--at` with the time that is shown takes in the entry.
    time = datetime.fromtimestamp(entry["time"], UTC) + timedelta(microseconds=999)
    when = time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    line = f"#{entry['number']}  {when}  {entry['who']}  {entry['action']}  {_what(entry)}"
    return "".join(each if each.isprintable() else " " for each in line)


def _what(entry: Data) -> str:
    match entry["action"]:
        case "build":
            key = entry["key"]
            names = [f"{name} {key[name][:_SHORT]}" for name in ("graph", "schedule", "toolchain")]
            return f"{entry['build']} for {key['target']}: {', '.join(names)}"
        case "reuse":
            return f"{entry['build']} for {', '.join(entry['targets'])}: from other builds"
        case "cancel":
            return f"{entry['kind']} {entry.get('build', entry['job'])}"
        case "failure":
            subject = entry.get("build", entry["job"])
            return f"{entry['kind']} {subject}: {entry['error']['detail'][:200]}"
        case "tag" | "rollback" | "untag":
            was = f" (was {entry['was'][:_SHORT]})" if entry["was"] else ""
            builds = "".join(f", build {build}" for build in entry.get("builds", ()))
            why = f": {entry['reason']}" if "reason" in entry else ""
            return f"{entry['tag']} -> {entry['release'] or 'nothing'}{was}{builds}{why}"
        case "revoke" | "reinstate":
            return f"{entry['build']} {entry['reason']}".rstrip()
        case "tune":
            choices = json.dumps(entry["best"]["choices"]) if entry["best"] else "the default"
            what = "graph" if "graph" in entry else "kernel"
            return f"{what} {entry['kernel'][:_SHORT]} for {entry['target']}: {choices}"
        case "delete":
            if "reason" in entry:  # a repair
                return f"{entry['keys'][0]}: {entry['reason']}"
            return f"{len(entry['keys'])} keys, {entry['bytes']:,} bytes"
    return json.dumps({name: value for name, value in entry.items() if name not in _COMMON})
