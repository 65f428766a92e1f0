"""Calls whose arguments share memory otherwise than those that the graph was traced on.

AOTAutograd turns a write into a new value and a last copy, which no other argument sees, unless it
found the two to overlap and made them views of one input, at the offsets that they then had. Dynamo
guards neither, so each call of a graph that writes is checked here.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._guards import TracingContext
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fusery.graph.spec import Array
from fusery.torch.backend import fallbacks
from fusery.torch.backend.layouts import FIRST_ADDRESS, MEMORY
from fusery.torch.backend.settings import Settings

_REASON = "an argument that it writes overlaps another, or did so otherwise when it was traced"
_MOST_WORK = 10_000  # in telling interleaved views apart; beyond it they count as overlapping


def checked(
    compiled: Callable[..., Any],
    module: fx.GraphModule,
    examples: Sequence[Any],
    settings: Settings,
) -> Callable[..., Any]:
    """What AOTAutograd has just made of a module, or for a call that it gets wrong the module."""
    metadata = TracingContext.get().fw_metadata
    writes = [each.mutates_data for each in metadata.input_info] if metadata else []
    held = [*module.parameters(), *module.buffers()]  # which AOTAutograd puts first
    inputs = [*held, *examples]
    positions = [i for i, x in enumerate(inputs) if _has_memory(x)]
    if not any(writes) or len(positions) < 2:
        return compiled
    pick = operator.itemgetter(*positions)
    traced = _sharing(pick(inputs)) if len(writes) != len(inputs) else None  # some were merged
    written = {n for n, i in enumerate(positions) if traced or writes[i]}

    def is_as_traced(tensors: Sequence[torch.Tensor]) -> bool:
        pairs = _overlapping(tensors, written)
        if traced is None:
            return not any(pairs)
        return _sharing(tensors) == traced and all(traced[i][0] == traced[j][0] for i, j in pairs)

    @wraps(compiled)
    def call(*arguments: Any) -> Any:
        if is_as_traced(pick((*held, *arguments))):
            return compiled(*arguments)
        fallbacks.report_whole(module, _REASON, settings)
        return module.forward(*arguments)

    return torch.compiler.disable(call)  # type: ignore[no-any-return,no-untyped-call]


def _has_memory(x: Any) -> bool:
    is_plain = isinstance(x, torch.Tensor) and not is_traceable_wrapper_subclass(x)
    return is_plain and x.is_cpu and not x.is_nested and torch._C._has_storage(x)


def _sharing(tensors: Sequence[torch.Tensor]) -> list[tuple[int, Hashable]]:
    """For each, the first that has its storage, and where it lies there unless it is alone."""
    groups: dict[torch.UntypedStorage, list[int]] = {}
    for index, x in enumerate(tensors):
        groups.setdefault(x.untyped_storage(), []).append(index)
    found = (groups[x.untyped_storage()] for x in tensors)
    return [(group[0], len(group) > 1 and _place(x)) for x, group in zip(tensors, found)]


def _place(x: torch.Tensor) -> Hashable:
    whole = x.untyped_storage().nbytes() if x._base is None else _place(x._base)
    return x.storage_offset(), x.shape, x.stride(), whole


def _overlapping(
    tensors: Sequence[torch.Tensor], written: Collection[int]
) -> Iterator[tuple[int, int]]:
    """The pairs that have a byte in common, and of which at least one is written."""
    starts = list(map(torch.Tensor.data_ptr, tensors))
    reaching: list[tuple[int, int]] = []  # the earlier ones that may reach this far, and their ends
    furthest = 0
    for i in sorted(range(len(starts)), key=starts.__getitem__):
        x, start = tensors[i], starts[i]
        if start >= furthest:
            reaching.clear()
        for j, end in reaching:
            if start < end and (i in written or j in written) and _meet(x, tensors[j]):
                yield j, i
        end = start and start + (x.nbytes if x.is_contiguous() else _span(x))
        reaching.append((i, end))
        furthest = max(furthest, end)


def _span(x: torch.Tensor) -> int:
    return (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride()))) * x.itemsize


def _meet(first: torch.Tensor, second: torch.Tensor) -> bool:
    try:
        return bool(np.shares_memory(_bytes_of(first), _bytes_of(second), _MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _bytes_of(x: torch.Tensor) -> Array:
    strides = [step * x.itemsize for step in x.stride()]
    return np.ndarray(x.shape, f"V{x.itemsize}", MEMORY, x.data_ptr() - FIRST_ADDRESS, strides)
