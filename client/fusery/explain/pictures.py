"""Pictures of a graph and of its kernels."""

from collections import defaultdict

from fusery.explain import texts
from fusery.explain.facts import AT_LOAD, Buffer, Facts, Kernel, Value
from fusery.explain.svg import FILLS, Box, Kind, draw
from fusery.graph import Graph, Node, dump
from fusery.graph.primitives import Input
from fusery.placement import CPU


def graph_svg(graph: Graph) -> str:
    """A box for each node. This needs no compiler."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    boxes = [_node_box(node, [numbers[x] for x in node.operands]) for node in graph.nodes]
    outputs = zip(graph.output_names, graph.outputs)
    return draw(boxes + [Box("output", [name], [numbers[node]]) for name, node in outputs])


def _node_box(node: Node, sources: list[int]) -> Box:
    lines = [dump.label(node), str(node.spec)]
    if isinstance(node.op, Input):
        return Box("weight" if node.op.weight else "input", lines)
    return Box("work", lines, sources)


def kernels_svg(facts: Facts) -> str:
    """A box for each kernel, and an arrow for each buffer that one passes to another."""
    writers: dict[int, list[int]] = defaultdict(list)  # by buffer id
    read: dict[int, list[Buffer]] = defaultdict(list)  # by kernel
    for buffer in facts.memory.buffers:
        writers[buffer.id] += buffer.writers
        for number in buffer.readers:
            read[number].append(buffer)
    boxes: list[Box] = []
    input_boxes: dict[int, int] = {}
    kernel_boxes: list[int] = []
    for kernel in facts.kernels:
        sources = []
        for buffer in read[kernel.number]:
            sources += [kernel_boxes[each] for each in writers[buffer.id] if each < kernel.number]
            if buffer.value is not None and not writers[buffer.id]:
                if buffer.id not in input_boxes:
                    input_boxes[buffer.id] = len(boxes)
                    boxes.append(_input_box(facts.values[buffer.value]))
                sources.append(input_boxes[buffer.id])
        lines = [texts.heading(kernel), *(facts.brief_lines(kernel) or [kernel.label])]
        kernel_boxes.append(len(boxes))
        boxes.append(Box(_kind(kernel), lines, sources))
    outputs = {b.index: b.id for b in facts.memory.buffers if b.space.endswith("output")}
    outputs.pop(len(facts.output_names), None)  # the sizes that depend on data
    for index, buffer_id in outputs.items():
        lines = [facts.output_names[index], facts.values[facts.stages[-1].outputs[index]].type]
        boxes.append(Box("output", lines, [kernel_boxes[each] for each in writers[buffer_id]]))
    return draw(boxes)


def _kind(kernel: Kernel) -> Kind:
    if kernel.runs == AT_LOAD:
        return "load"
    return "work" if kernel.device == CPU else "gpu"


def _input_box(value: Value) -> Box:
    lines = [value.op, f"%{value.id}: {value.type}"]
    return Box("weight" if value.op.startswith("weight") else "input", lines)


def dot(facts: Facts) -> str:
    """A value that several kernels compute, each for itself, is drawn in the last of them."""
    home = {each: kernel.number for kernel in facts.kernels for each in kernel.computes}
    lines = ['node [shape=box, style=filled, fillcolor=white, fontname="monospace"];']
    for value in facts.values.values():
        label = dump.quoted(value.op, f"%{value.id}: {value.type}", *filter(None, [value.origin]))
        lines.append(f"v{value.id} [label={label}];")
        lines += [f"v{operand} -> v{value.id};" for operand in value.operands]
    for index, (name, each) in enumerate(zip(facts.output_names, facts.stages[-1].outputs)):
        lines.append(f'out{index} [label={dump.quoted(name)}, fillcolor="{FILLS["output"]}"];')
        lines.append(f"v{each} -> out{index};")
    for kernel in facts.kernels:
        members = " ".join(f"v{each};" for each in kernel.computes if home[each] == kernel.number)
        fill = FILLS[_kind(kernel)]
        style = f'label={dump.quoted(texts.title(kernel))}; bgcolor="{fill}";'
        lines.append(f"subgraph cluster_{kernel.number} {{ {style} {members} }}")
    return "digraph fusery {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
