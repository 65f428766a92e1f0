"""RNN, GRU and LSTM. The input's share of the gates is one product, before the loop over time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fusery.errors import GraphError
from fusery.graph import Node, control, ops
from fusery.graph.axes import along, pick, stack
from fusery.graph.composites import clip
from fusery.graph.node import Operand
from fusery.graph.ops import widen
from fusery.graph.spec import FLOAT32, INT32, INT64
from fusery.onnx import microsoft
from fusery.onnx.call import Call, rule
from fusery.onnx.rules.activations import NAMED
from fusery.onnx.rules.control import MAX_UNROLLED
from fusery.onnx.rules.quantization import dequantized, quantize_dynamically
from fusery.onnx.rules.shapes import cut
from fusery.sizes import is_open

Activation = Callable[[Node], Node]
Multiply = Callable[[Node, Node], Node]


def _activations(op: Call, names: list[str]) -> Iterator[Activation]:
    given = [iter(op.get(f"activation_{key}", [])) for key in ("alpha", "beta")]
    for name in names:
        if name.lower() not in NAMED:
            raise GraphError(f"{op.name} has no activation '{name}'")
        function, defaults = NAMED[name.lower()]
        yield partial(function, **{k: next(each, defaults[k]) for k, each in zip(defaults, given)})


@dataclass(frozen=True)
class _Cell:
    """One direction's parameters. Its steps take the input's share of the gates, and the state."""

    op: Call
    activations: list[Activation]
    recurrence: Node  # [hidden, gates * hidden]
    bias: Node  # of the recurrence
    peepholes: Node | None
    multiply: Multiply

    def gate(self, index: int, x: Node) -> Node:
        limit = self.op.get("clip")
        return self.activations[index](x if limit is None else clip(x, -limit, limit))

    def gates(self, x: Node) -> list[Node]:
        hidden = self.recurrence.shape[0]
        return cut(x, -1, [hidden] * (x.shape[-1] // hidden))

    def rnn(self, x: Node, h: Node) -> list[Node]:
        return [self.gate(0, x + ops.matmul(h, self.recurrence) + self.bias)]

    def gru(self, x: Node, h: Node) -> list[Node]:
        xz, xr, xn = self.gates(x)
        weights, biases = self.gates(self.recurrence), self.gates(self.bias)
        hz, hr, hn = (ops.matmul(h, w) + b for w, b in zip(weights, biases))
        update, reset = self.gate(0, xz + hz), self.gate(0, xr + hr)
        if self.op["linear_before_reset"]:
            candidate = self.gate(1, xn + reset * hn)
        else:
            candidate = self.gate(1, xn + ops.matmul(reset * h, weights[2]) + biases[2])
        return [(1 - update) * candidate + update * h]

    def lstm(self, x: Node, h: Node, c: Node) -> list[Node]:
        i, o, f, new = self.gates(x + self.multiply(h, self.recurrence) + self.bias)
        peep = self.peepholes and self.gates(self.peepholes)
        admit = self.gate(0, i + peep[0] * c if peep else i)
        keep = (
            1 - admit if self.op["input_forget"] else self.gate(0, f + peep[2] * c if peep else f)
        )
        c = keep * c + admit * self.gate(1, new)
        return [self.gate(0, o + peep[1] * c if peep else o) * self.activations[2](c), c]


# Each operator's step, how many tensors its state has, and its default activations.
_CELLS: dict[str, tuple[Callable[..., list[Node]], int, list[str]]] = {
    "RNN": (_Cell.rnn, 1, ["Tanh"]),
    "GRU": (_Cell.gru, 1, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, 2, ["Sigmoid", "Tanh", "Tanh"]),
}


def _over_time(
    kind: str, cell: _Cell, inputs: Node, state: list[Node], lengths: Node | None, backwards: bool
) -> list[Node]:
    """The output at every step, and the last state. A row rests beyond its own length."""

    def step(time: Node | int, x: Node, state: Sequence[Node]) -> list[Node]:
        new = _CELLS[kind][0](cell, x, *state)
        if lengths is None:
            return [new[0], *new]
        active = ops.compare("gt", along(lengths, 0, 2), time)
        return [ops.select(active, new[0], 0), *map(partial(ops.select, active), new, state)]

    count, batch, _ = inputs.shape
    if is_open(count) or not 0 < count <= MAX_UNROLLED:
        state = [ops.conform(x, (batch,)) for x in state]

        def advance(index: Node, every: Node, *state: Node) -> list[Operand]:
            time = ops.constant(count - 1, INT64) - index if backwards else index
            output, *new = step(ops.cast(time, INT32), ops.gather(inputs, time), state)
            shaped = (ops.conform(x, old.shape) for x, old in zip(new, state))
            return [True, ops.scatter("set", every, output, time), *shaped]

        blank = ops.full((count, *state[0].shape), 0, inputs.dtype)
        return control.loop(advance, [blank, *state], count)
    outputs = {}
    for time in reversed(range(count)) if backwards else range(count):
        outputs[time], *state = step(time, pick(inputs, 0, time), state)
    return [stack([outputs[time] for time in range(count)], 0), *state]


@rule(*_CELLS)
def recurrent(op: Call, x: Node, w: Node, r: Node, *optional: Node | None) -> tuple[Node, ...]:
    return _run(op, op.name, ops.matmul, x, w, r, *optional)


@microsoft.rule(
    "DynamicQuantizeLSTM",
    activations=list[str],
    activation_alpha=list[float],
    activation_beta=list[float],
    clip=float,
    direction="forward",
    hidden_size=int,
    input_forget=0,
)
def quantized_lstm(
    op: Call,
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None,
    lengths: Node | None,
    h: Node | None,
    c: Node | None,
    peepholes: Node | None,
    w_scale: Node,
    w_zero: Node,
    r_scale: Node,
    r_zero: Node,
) -> tuple[Node, ...]:
    """Its weights are transposed, with a scale for each direction, or for each column too."""

    def real(codes: Node, *parts: Node) -> Node:
        scale, zero = (ops.reshape(y, (y.shape[0], 1, y.spec.size // y.shape[0])) for y in parts)
        return ops.transpose(dequantized(op, codes, scale, zero, FLOAT32), (0, 2, 1))

    def multiply(a: Node, b: Node) -> Node:
        return ops.matmul(dequantized(op, *quantize_dynamically(op, a), FLOAT32), b)

    weights = real(w, w_scale, w_zero), real(r, r_scale, r_zero)
    return _run(op, "LSTM", multiply, x, *weights, bias, lengths, h, c, peepholes)


def _run(
    op: Call, kind: str, multiply: Multiply, x: Node, w: Node, r: Node, *optional: Node | None
) -> tuple[Node, ...]:
    bias, lengths, *initial, peepholes = (y and widen(y) for y in [*optional, *[None] * 5][:5])
    direction = op.choice("direction", "forward", "reverse", "bidirectional")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    _, states, defaults = _CELLS[kind]
    activations = list(_activations(op, op.get("activations", defaults * len(backwards))))
    batch_first = int(bool(op.get("layout")))
    steps = ops.move_axis(widen(x), batch_first, 0)
    no_state = ops.full((steps.shape[1], r.shape[-1]), 0, steps.dtype)
    biases = bias or ops.full((len(backwards), 2 * w.shape[1]), 0, steps.dtype)
    runs = []
    for index, reverse in enumerate(backwards):
        own_w, own_r = (ops.transpose(pick(widen(y), 0, index), (1, 0)) for y in (w, r))
        input_bias, state_bias = cut(pick(biases, 0, index), 0, [w.shape[1]] * 2)
        own = activations[index * len(defaults) :]
        cell = _Cell(op, own, own_r, state_bias, peepholes and pick(peepholes, 0, index), multiply)
        state = [pick(y, batch_first, index) if y else no_state for y in initial[:states]]
        inputs = multiply(steps, own_w) + input_bias
        runs.append(_over_time(kind, cell, inputs, state, lengths, reverse))
    every, *last = zip(*runs)
    y = ops.transpose(stack(every, 1), (2, 0, 1, 3)) if batch_first else stack(every, 1)
    return tuple(ops.cast(z, x.dtype) for z in [y, *(stack(ends, batch_first) for ends in last)])
