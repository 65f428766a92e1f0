"""LSTMs, GRUs and plain recurrent layers, as loops. PyTorch would spell out every step."""

from collections.abc import Sequence

from fusery.graph import Node, composites, control, ops, random
from fusery.graph.axes import pick, stack
from fusery.graph.matrices import swapped
from fusery.graph.node import Operand
from fusery.graph.spec import INT64
from fusery.torch.call import Call, rule


def _gates(x: Node, count: int) -> list[Node]:
    size = x.shape[-1] // count
    return [ops.slice_axis(x, -1, i * size, (i + 1) * size) for i in range(count)]


def _cell(kind: str, of_input: Node, of_state: Node, state: Sequence[Node]) -> list[Node]:
    """The next state, from the input's and the state's shares of the gates."""
    if kind == "lstm":
        admit, keep, new, show = _gates(of_input + of_state, 4)
        c = composites.sigmoid(keep) * state[1] + composites.sigmoid(admit) * ops.unary("tanh", new)
        return [composites.sigmoid(show) * ops.unary("tanh", c), c]
    if kind == "gru":
        (xr, xz, xn), (hr, hz, hn) = _gates(of_input, 3), _gates(of_state, 3)
        new = ops.unary("tanh", xn + composites.sigmoid(xr + hr) * hn)
        return [(state[0] - new) * composites.sigmoid(xz + hz) + new]
    total = of_input + of_state
    return [ops.unary("tanh", total) if kind == "rnn_tanh" else composites.relu(total)]


def _over_time(
    kind: str, x: Node, state: list[Node], weights: list[Node], has_biases: bool, backwards: bool
) -> list[Node]:
    """The output at every step, and the last state. An LSTM's fifth weight projects its output."""
    w, r, *rest = weights
    (b, c), projections = rest[:2] if has_biases else (0, 0), rest[2 * has_biases :]
    inputs, count = ops.matmul(x, swapped(w)) + b, x.shape[0]

    def advance(index: Node, every: Node, *old: Node) -> list[Operand]:
        time = ops.constant(count - 1, INT64) - index if backwards else index
        h, *others = _cell(kind, ops.gather(inputs, time), ops.matmul(old[0], swapped(r)) + c, old)
        h = ops.matmul(h, swapped(projections[0])) if projections else h
        return [True, ops.scatter("set", every, h, time), h, *others]

    state = [ops.conform(each, x.shape[1:2]) for each in state]
    return control.loop(advance, [ops.full((count, *state[0].shape), 0, x.dtype), *state], count)


@rule("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input")
def recurrent(
    op: Call,
    x: Node,
    initial: Node | Sequence[Node],
    parameters: Sequence[Node],
    has_biases: bool,
    layers: int,
    rate: float,
    training: bool,
    both_ways: bool,
    batch_first: bool,
) -> list[Node]:
    x, ways = ops.move_axis(op.wide(x), int(batch_first), 0), 1 + both_ways
    states = [initial] if isinstance(initial, Node) else initial
    each, last = len(parameters) // (layers * ways), []
    for layer in range(layers):
        if layer and rate and training:
            kept = random.survivors(op.state(), x.shape, rate)
            x = ops.select(kept, x * random.survivor_scale(rate), 0)
        outputs = []
        for way in range(ways):
            place = layer * ways + way
            weights = [op.wide(w) for w in parameters[place * each : (place + 1) * each]]
            state = [pick(op.wide(s), 0, place) for s in states]
            output, *state = _over_time(op.name, x, state, weights, has_biases, bool(way))
            outputs.append(output)
            last.append(state)
        x = ops.concat(outputs, -1)
    return [ops.move_axis(x, 0, int(batch_first)), *(stack(part, 0) for part in zip(*last))]
