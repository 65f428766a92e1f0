"""A call of a NumPy function, drawn from its signature and written out as a small program."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import Parameter

import numpy as np

from tests.client.array.differential.values import DTYPES, Argument, Code, Draws
from tests.numpy_checks import in_numpy

_SIGNED = (
    "tri",
    "tril",
    "triu",
    "arange",
    "pad",
    "_indices_from",
    "fftfreq",
)  # NumPy mishandles unsigned ones
LEFT_OUT = object()  # what a strategy gives when its parameter does not go with the others


class Keywords(dict):
    """The strategies for what a function takes as `**kwargs`."""


@dataclass(frozen=True)
class Subject:
    """A function to test. Its strategies take the `Draws` so far, and are called in their order."""

    name: str
    strategies: dict[str, Callable]
    rounds: bool = False  # its floats may differ from NumPy's by rounding
    sums: bool = False  # it has intermediate results, so the extreme floats are not for it
    normwise: bool = False  # each element may be off by a share of the largest
    any_signs: bool = False  # its vectors may point either way
    wild: bool = True  # NaN and infinities are for it
    signed_zeros: bool = True
    always: tuple[str, ...] = ()  # optional parameters that every call has
    form: str = "{call}"  # the expression to compare, over the call and its arguments
    reference: str | None = None  # the same for NumPy, where we settle what it leaves open
    signature: inspect.Signature | None = field(default=None, repr=False)  # if NumPy gives none

    @functools.cached_property
    def function(self):
        return eval(self.name, {"np": np, "operator": operator})

    @functools.cached_property
    def own(self):
        """Its strategies, with those for `**kwargs` among them."""
        found = {}
        for name, strategy in self.strategies.items():
            found |= strategy if isinstance(strategy, Keywords) else {name: strategy}
        return found

    @functools.cached_property
    def parameters(self):
        """NumPy's parameters, with `**kwargs` spelled out."""
        found = dict((self.signature or inspect.signature(self.function)).parameters)
        for name in [name for name, p in found.items() if p.kind is Parameter.VAR_KEYWORD]:
            if isinstance(self.strategies.get(name), Keywords):
                del found[name]
                for key in self.strategies[name]:
                    found.setdefault(key, Parameter(key, Parameter.KEYWORD_ONLY, default=None))
        return found


@dataclass(frozen=True)
class Call:
    subject: Subject
    given: Draws
    inputs: list  # of the program
    source: str
    reference: str

    def __str__(self):
        with np.printoptions(floatmode="unique", linewidth=200):
            return "\n".join([self.source, *(f"a{i} = {x!r}" for i, x in enumerate(self.inputs))])


def compiled(source):
    names = {"np": np, "inf": np.inf, "nan": np.nan}
    names |= {"infj": complex(0, np.inf), "nanj": complex(0, np.nan)}
    exec(source, names)
    return names["program"]


def draw_call(draw, subject, common, dtypes=DTYPES):
    """Some of the parameters, by position up to some point and by name from there."""
    given = Draws(draw, (1 if subject.sums else 2) * subject.wild, dtypes)
    parameters, own = subject.parameters, subject.own
    places = [name for name, p in parameters.items() if p.kind <= Parameter.VAR_POSITIONAL]
    positional = places[: given.pick(0, 0, lambda: given.between(0, len(places)))]
    odds = given.pick(2, 1, 5)

    def is_wanted(name):
        needed = parameters[name].default is Parameter.empty or name in subject.always
        unspeakable = name in positional and parameters[name].default is np._NoValue
        return needed or unspeakable or given.between(0, odds) == 1

    first = next(iter(parameters))
    for name in dict.fromkeys([*[first] * (first not in own), *own, *parameters]):
        if name in parameters and name != "out" and is_wanted(name):
            value = (own.get(name) or common[name])(given)
            given.update({} if value is LEFT_OUT else {name: value})
    style = given.pick(*["plain"] * 4, "column-major", "literal arrays", "NumPy integers")
    # Without out=, what the where= of a ufunc leaves out is garbage.
    leaves_gaps = "where" in given and "casting" in parameters
    if "out" in parameters and (leaves_gaps or is_wanted("out")):
        call = _written(subject, given, positional, style)
        try:
            result, _ = in_numpy(compiled(call.reference), *call.inputs)
        except Exception:
            return call
        outs = [own.get("out", common["out"])(given, np.asarray(x)) for x in _parts(result)]
        given["out"] = tuple(outs) if isinstance(result, tuple) else outs[0]
    return _written(subject, given, positional, style)


def _parts(result):
    return result if isinstance(result, tuple) else (result,)


def _written(subject, given, positional, style):
    """The program: it copies its arrays, makes the call, and returns the copies as well."""
    inputs, copies = [], []

    def text(value, literal=False):
        if isinstance(value, np.ndarray) and literal and value is not given.x:
            return f"np.array({value.ravel().tolist()}, '{value.dtype}').reshape({value.shape})"
        if isinstance(value, np.ndarray | Argument):
            name = f"a{len(inputs)}"
            inputs.append(getattr(value, "value", value))
            copies.extend([name] * isinstance(value, np.ndarray))
            return name
        if isinstance(value, list):
            return f"[{', '.join(text(item, literal) for item in value)}]"
        if isinstance(value, tuple):
            return f"({''.join(f'{text(item, literal)}, ' for item in value)})"
        if type(value) is int and style == "NumPy integers" and abs(value) < 128:
            return f"np.{'u' * (value >= 0 and not subject.name.endswith(_SIGNED))}int8({value})"
        if isinstance(value, np.ufunc):
            return f"np.{value.__name__}"
        return value if isinstance(value, Code) else repr(value)

    texts = {
        name: text(value, style == "literal arrays" and name != "out")
        for name, value in given.items()
    }
    defaults = {name: repr(p.default) for name, p in subject.parameters.items()}
    call = _call(subject, texts, positional)
    # Some of NumPy's functions refuse a column-major out=, and np.choose gets it wrong.
    orders = {
        name: "CF"[style == "column-major" and f"{name}," not in f"{texts.get('out')},"]
        for name in copies
    }
    kept = [] if given.get("overwrite_input") else copies

    def program(form):
        lines = [
            f"def program({', '.join(f'a{i}' for i in range(len(inputs)))}):",
            *(f"{name} = {name}.copy('{orders[name]}')" for name in copies),
            f"return {form.format(call=call, **defaults | texts)}, [{', '.join(kept)}]",
        ]
        return "\n    ".join(lines)

    reference = program(subject.reference or subject.form)
    return Call(subject, given, inputs, program(subject.form), reference)


def _call(subject, texts, positional):
    parameters = list(subject.parameters.values())
    nameless = (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
    placed = [
        i
        for i, p in enumerate(parameters)
        if p.name in texts and (p.name in positional or p.kind in nameless)
    ]
    count = max(placed, default=-1) + 1
    words = [
        "*" * (p.kind is Parameter.VAR_POSITIONAL)
        + texts.get(p.name, "float" if p.default is float else repr(p.default))
        for p in parameters[:count]
    ]
    words += [f"{p.name}={texts[p.name]}" for p in parameters[count:] if p.name in texts]
    callee = subject.name
    if callee.startswith(("np.ndarray.", "np.ufunc.")):
        callee = f"{words.pop(0)}.{callee.rpartition('.')[2]}"
    return f"{callee}({', '.join(words)})"
