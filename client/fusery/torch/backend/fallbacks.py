"""Which operators stay in PyTorch, and the warning or the refusal that says so."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.effects import with_effects
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from fusery.errors import FallbackWarning, UnsupportedError
from fusery.torch import importer
from fusery.torch.backend.nodes import is_part, is_pure_arithmetic, is_update
from fusery.torch.backend.settings import Settings
from fusery.torch.refusals import operator_of, place_of

_STAYS = "fusery_stays"  # a key of a node's `meta`, which copies of its graph keep
_warned: set[str] = set()


def stays(node: fx.Node) -> bool:
    """Whether `find` has left it to PyTorch."""
    return bool(node.meta.get(_STAYS))


def find(modules: Iterable[fx.GraphModule], settings: Settings) -> None:
    """Mark the calls that Fusery lacks, and report them all at once."""
    lacking: dict[str, list[fx.Node]] = defaultdict(list)
    for node in (node for module in modules for node in _without_tokens(module.graph).nodes):
        if node.op != "call_function":
            continue
        draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if draws and settings.fallback_random and not _is_attention(node):
            node.meta[_STAYS] = True
        elif reason := _obstacle(node):
            node.meta[_STAYS] = True
            if not is_pure_arithmetic(node):  # which Python does before or after a piece
                lacking[f"{operator_of(node)}: {reason}"].append(node)
    report({what: f"at {place_of(nodes[0])}" for what, nodes in lacking.items()}, settings)


def is_elsewhere(module: fx.GraphModule, settings: Settings) -> bool:
    """Whether the operators of Dynamo's graph are all on other devices, which is then reported."""
    devices = _devices([node.meta.get("example_value") for node in _calls(module)])
    if not devices or "cpu" in devices:
        return False
    report_whole(module, _not_the_cpu(devices), settings)
    return True


def report_whole(module: fx.GraphModule, reason: str, settings: Settings) -> None:
    report({f"the whole graph: {reason}": f"at {place_of(_calls(module)[0])}"}, settings)


def report(places: Mapping[str, str], settings: Settings) -> None:
    """From what is lacking to where it is first used. A process is warned of each thing once."""
    new = [what for what in places if settings.is_strict or what not in _warned]
    if not new:
        return
    listed = "".join(f"\n  {what} ({places[what]})" for what in new)
    if settings.is_strict:
        raise UnsupportedError(
            f"with fullgraph=True nothing may run in PyTorch, but Fusery cannot compile:{listed}",
            hint="leave out fullgraph=True, and only these run in PyTorch",
        )
    _warned.update(new)
    warnings.warn(f"these run in PyTorch, and not in Fusery:{listed}", FallbackWarning, 2)


def forget_warnings() -> None:
    _warned.clear()


def _without_tokens(graph: fx.Graph) -> fx.Graph:
    """AOTAutograd passes a token through the checks of `torch.linalg`, only so that they are kept.
    Our factorisations fail by themselves."""
    check = torch.ops.aten._linalg_check_errors.default
    for node in graph.find_nodes(op="call_function", target=with_effects):
        if node.args[1] is check and not _obstacle(_maker(node.all_input_nodes[1])):
            for part in list(node.users):
                part.replace_all_uses_with(node.all_input_nodes[0])
                graph.erase_node(part)
            node.target, node.args, node.meta["val"] = check, node.args[2:], None
    return graph


def _calls(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call")]


def _maker(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if is_part(node) else node


def _obstacle(node: fx.Node) -> str | None:
    examples = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if (devices := _devices(examples)) - {"cpu"}:
        return _not_the_cpu(devices)
    with unset_fake_temporarily():  # since constants are real tensors
        return None if is_update(node) else importer.obstacle(node)


def _is_attention(node: fx.Node) -> bool:
    """It has the tag of a random operator, but on a CPU its dropout is spelled out."""
    return node.target is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def _devices(examples: list[Any]) -> set[str]:
    return {x.device.type for x in tree_leaves(examples) if isinstance(x, torch.Tensor)}


def _not_the_cpu(devices: set[str]) -> str:
    return f"its tensors are on {', '.join(sorted(devices - {'cpu'}))}, and not on the CPU"
