"""A whole model's choices, in one dict whose keys are "name: subject".

The subject of a knob is its kernel's hash, and that of a decision describes some work.
"""

import re
from collections.abc import Mapping
from typing import TypeAlias

from fusery.schedule.choices import Selection

Choices: TypeAlias = dict[str, Selection]


def name_of(key: str) -> str:
    return key.partition(": ")[0]


def subject_of(key: str) -> str:
    return key.partition(": ")[2]


def is_knob(key: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", subject_of(key)))


def decisions_in(choices: Mapping[str, Selection]) -> Choices:
    return {key: answer for key, answer in choices.items() if not is_knob(key)}


def knobs_in(choices: Mapping[str, Selection]) -> dict[str, Choices]:
    """By kernel."""
    found: dict[str, Choices] = {}
    for key in filter(is_knob, choices):
        found.setdefault(subject_of(key), {})[name_of(key)] = choices[key]
    return found
