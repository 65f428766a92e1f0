"""`fy.jit`: trace and compile on the first call, and afterwards only check and run."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MethodType
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from fusery import trees
from fusery.array import Tensor, lazy, programs, recording
from fusery.client import Client
from fusery.errors import ArgumentError
from fusery.graph import Graph, Node
from fusery.options import Options
from fusery.tracing import calls
from fusery.tracing.calls import Trace, Traceable
from fusery.tracing.guards import Numbers
from fusery.tracing.session import Session

if TYPE_CHECKING:
    from fusery.explain import Explanation, Explanations
    from fusery.runtime import Program

_MOST_VARIANTS = 256
_tracing = recording.active.get


class Jitted:
    """A function that runs as compiled code. Inside a trace it is inlined instead."""

    def __init__(
        self,
        traceable: Traceable,
        options: Options | None = None,
        client: "Client | None" = None,
        integers_may_be_static: bool = False,
    ) -> None:
        functools.update_wrapper(self, traceable.function, updated=())
        self.traceable, self.options, self.client = traceable, options, client
        self._integers_may_be_static = integers_may_be_static
        self._variants: list[Callable[[Any, Any], Any]] = []  # the last one used comes first
        self._latest: Callable[[Any, Any], Any] = lambda args, kwargs: NotImplemented
        self._floats: dict[str, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _tracing() is not None:
            return calls.inline(self.traceable, args, kwargs)
        result = self._latest(args, kwargs)
        return self._search(args, kwargs) if result is NotImplemented else result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name if it is a decorated global, as a function is. Compiled code stays behind."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Jitted, (self.traceable, self.options, self.client, self._integers_may_be_static)

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph that a call with these arguments runs. Every array it reads is an input."""
        return _graph_of(self._trace(args, kwargs))

    def program(self, /, *args: Any, **kwargs: Any) -> "Program":
        """That graph, compiled and loaded."""
        return programs.load(self.graph(*args, **kwargs), self.options, self.client)

    def explain(self, /, *args: Any, **kwargs: Any) -> "Explanation | Explanations":
        """What the compiler does with that graph."""
        return (self.client or Client()).explain(self.graph(*args, **kwargs), options=self.options)

    def __repr__(self) -> str:
        return f"<jit of {self.traceable.function!r}>"

    def _search(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for variant in self._variants[1:]:
            result = variant(args, kwargs)
            if result is not NotImplemented:
                self._prefer(variant)
                return result
        leaves, tree = trees.flatten((args, kwargs))
        tensors = [leaf.node for leaf in leaves if isinstance(leaf, Tensor)]
        if not tensors:
            return self._compile_and_call(args, kwargs)
        if not all(map(lazy.is_lazy, tensors)):
            return calls.inline(self.traceable, args, kwargs)
        args, kwargs = tree.unflatten(x.numpy() if isinstance(x, Tensor) else x for x in leaves)
        result = self(*args, **kwargs)
        return trees.map_leaves(lambda x: Tensor(x) if isinstance(x, np.ndarray) else x, result)

    def _prefer(self, variant: Callable[[Any, Any], Any]) -> None:
        others = [other for other in self._variants if other is not variant]
        self._variants, self._latest = [variant, *others][:_MOST_VARIANTS], variant

    def _trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
        """Trace with as many numbers as inputs as the function allows."""
        attempts = [(self.traceable, self._floats)] if self._floats else []
        attempts.append((self.traceable, {}))
        if self._integers_may_be_static:
            attempts.append((replace(self.traceable, numbers=Numbers.FLOATS), {}))
        for index, (traceable, floats) in enumerate(attempts):
            session = Session(True, traceable.assume_pure, floats)
            try:
                trace = calls.record(traceable, args, kwargs, session)
            except Exception:
                if index == len(attempts) - 1 or session.refusal is not None:
                    raise
            else:
                break
        self._floats = session.floats | self._floats
        return trace

    def _compile_and_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        trace = self._trace(args, kwargs)
        session = trace.capture.session
        graph, guards = _graph_of(trace), session.guards
        entries = [calls.entry_of(node, session) for node in trace.inputs]
        if any(entry.value is None for entry in entries):
            raise ArgumentError("a call needs arrays, not a Spec", hint="fy.trace takes a Spec")
        read = set(map(id, entries))
        for node, entry in session.entries.items():
            if session.shows_layout and entry.value is not None:
                guards.require_layout(entry.source, entry.value)
            if id(entry) not in read:  # its shape may have been
                guards.require_fit(entry.source, node.spec)
        if graph.outputs:
            program = programs.load(graph, self.options, self.client)
            fast, flat = program.fast, program.flat
        else:
            fast = flat = tuple
        inputs = [(entry.source, node.spec) for entry, node in zip(entries, graph.inputs)]
        variant, nest = guards.functions(inputs, _results(trace), fast, flat)
        self._prefer(variant)
        return nest(flat(*[entry.value for entry in entries]))


def traceable_of(fn: Callable[..., Any]) -> Traceable:
    return fn.traceable if isinstance(fn, Jitted) else Traceable(fn)


def _graph_of(trace: Trace) -> Graph:
    """A flat graph whose inputs are `trace.inputs`, in that order, with no weights."""
    return programs.flat_graph(trace.outputs, trace.inputs, trace.donated)


def _results(trace: Trace) -> str:
    """The function's result, as an expression in the program's."""
    guards = trace.capture.session.guards
    single = len(trace.outputs) == 1
    outputs = iter(["result"] if single else map("result[{}]".format, range(len(trace.outputs))))
    leaves = [next(outputs) if isinstance(x, Node) else guards.constant(x) for x in trace.results]
    return guards.nesting(trace.tree, iter(leaves))


@overload
def jit(fn: None = None, **settings: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
@overload
def jit(fn: Callable[..., Any], *positions: Any, **settings: Any) -> Jitted: ...
def jit(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    *,
    assume_pure: bool = False,
    options: Options | Mapping[str, Any] | None = None,
    client: "Client | None" = None,
) -> Any:
    """Compile a NumPy function, once for each combination of shapes and dtypes.

    The values of the arguments in `static_argnums` are compiled in. The arrays in those of
    `donate_argnums` are updated in place. `assume_pure` lets an impure function be traced.
    """
    static = calls.positions(static_argnums, "static_argnums")
    donated = calls.positions(donate_argnums, "donate_argnums")
    if set(static) & set(donated):
        raise ArgumentError("an argument cannot be both static and donated")
    settings = Options.of(options)

    def decorate(function: Callable[..., Any]) -> Jitted:
        return Jitted(Traceable(function, static, donated, assume_pure), settings, client)

    return decorate if fn is None else decorate(fn)
