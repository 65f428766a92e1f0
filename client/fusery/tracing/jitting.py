"""`fy.jit`: trace and compile on the first call, and afterwards only check and run."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MethodType
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from fusery import trees
from fusery.array import Tensor, lazy, programs, recording
from fusery.client import Client
from fusery.errors import (
    FuseryError,
    OutOfMemoryError,
    OutOfRangeError,
    SizeError,
    TraceError,
    UnavailableError,
)
from fusery.graph import Graph
from fusery.options import Options
from fusery.tracing import calls, variants
from fusery.tracing.calls import Trace, Traceable
from fusery.tracing.effects import Purity
from fusery.tracing.guards import Numbers
from fusery.tracing.ranges import History, Ranges
from fusery.tracing.session import Session
from fusery.tracing.specialising import Specialiser
from fusery.tracing.variants import Variant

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
        opens_axes: bool = True,
    ) -> None:
        functools.update_wrapper(self, traceable.function, updated=())
        self.traceable, self.options, self.client = traceable, options, client
        self._integers_may_be_static, self._opens_axes = integers_may_be_static, opens_axes
        self._history, self._numbers = History(), Specialiser()
        self._variants: list[Variant] = []  # the last one used comes first
        self._general: list[Variant] = []  # slower ones, for calls that none of those fits
        self._latest: Variant = lambda args, kwargs: NotImplemented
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
        settings = self._integers_may_be_static, self._opens_axes
        return Jitted, (self.traceable, self.options, self.client, *settings)

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph for arguments of just these shapes. Every array it reads is an input."""
        return variants.graph_of(self._trace(args, kwargs))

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
        for variant in self._general:
            if (result := variant(args, kwargs)) is not NotImplemented:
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

    def _prefer(self, variant: Variant) -> None:
        others = [other for other in self._variants if other is not variant]
        self._variants, self._latest = [variant, *others][:_MOST_VARIANTS], variant

    def _trace(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        ranges: Ranges | None = None,
        exact: bool = False,
    ) -> Trace:
        """Trace with as many numbers as inputs as the function allows."""

        def attempt(traceable: Traceable, floats: Any, made: list[Session], names: Any) -> Trace:
            made.append(session := Session(True, traceable.assume_pure, floats))
            session.ranges, session.exact, session.updates_arguments = ranges, exact, True
            session.compiled_in, session.may_compile_in = names, True
            return calls.record(traceable, args, kwargs, session)

        attempts = [(self.traceable, self._floats)] if self._floats else []
        attempts.append((self.traceable, {}))
        if self._integers_may_be_static:
            attempts.append((replace(self.traceable, numbers=Numbers.FLOATS), {}))
        for index, (traceable, floats) in enumerate(attempts):
            sessions: list[Session] = []
            record = functools.partial(attempt, traceable, floats, sessions)
            try:
                trace = self._numbers.trace(record, sessions)
            except Exception:
                if index == len(attempts) - 1 or sessions[0].refusal is not None:
                    raise
            else:
                break
        self._floats = trace.capture.session.floats | self._floats
        return trace

    def _trace_open(self, args: Sequence[Any], kwargs: Mapping[str, Any], exact: bool) -> Trace:
        """Leave open the axes that vary, if the function and these sizes allow it."""
        ranges = Ranges(self._history)
        try:
            trace = self._trace(args, kwargs, ranges, exact)
        except Exception:
            if not ranges.opened:
                raise
            trace = self._trace(args, kwargs, exact=exact)
            self._history.fixed |= ranges.opened
            return trace
        if ranges.opened and not variants.suits(trace, ranges.values):
            return self._trace(args, kwargs, exact=exact)
        if self._opens_axes and trace.capture.session.purity <= Purity.LOCAL_MUTATION:
            self._history.add(ranges.call)
        return trace

    def _traces(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Trace]:
        """Each takes less for granted than the one before, whose sizes did not fit the call."""
        yield (trace := self._trace_open(args, kwargs, exact=False))
        from_data = bool(variants.graph_of(trace).definitions)
        with contextlib.suppress(TraceError):  # since a slice that may be cut short has no len()
            if from_data:
                yield (trace := self._trace_open(args, kwargs, exact=True))
            if trace.capture.session.speculative:
                yield (trace := self._trace(args, kwargs, exact=from_data))
        if any(entry.tensor.weak for entry in trace.capture.session.entries.values()):
            session = Session(True, self.traceable.assume_pure)
            session.exact = session.updates_arguments = True
            traceable = replace(self.traceable, numbers=Numbers.FLOATS)
            yield calls.record(traceable, args, kwargs, session)

    def _compile_and_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for trace in self._traces(args, kwargs):
            graph, session = variants.graph_of(trace), trace.capture.session
            try:
                variant, first_call = variants.load(trace, graph, self.options, self.client)
            except FuseryError as error:  # such as bounds too large, or a service of old
                if isinstance(error, UnavailableError) or not variants.is_open(graph):
                    raise
                self._history.fixed |= session.ranges.opened if session.ranges else set()
                misfit = error
                continue
            try:
                result = first_call()
            except (SizeError, OutOfMemoryError) as error:
                if not variants.can_retry(graph):
                    raise
                misfit = error
            except Exception as error:
                if not (isinstance(error, OutOfRangeError) or session.failures.may_happen):
                    raise
                self._keep(variant, session, graph)
                raise
            else:
                self._keep(variant, session, graph)
                return result
        raise misfit

    def _keep(self, variant: Variant, session: Session, graph: Graph) -> None:
        if session.exact and graph.dims:
            self._general = [*self._general, variant][-_MOST_VARIANTS:]
        elif session.speculative:
            self._general = [variant, *self._general][:_MOST_VARIANTS]
        else:
            self._prefer(variant)


def traceable_of(fn: Callable[..., Any]) -> Traceable:
    return fn.traceable if isinstance(fn, Jitted) else Traceable(fn)


def transformed(fn: Callable[..., Any], function: Callable[..., Any]) -> Jitted:
    """`function`, which is made from `fn` as a gradient is, compiled with the settings of `fn`."""
    outer = replace(traceable_of(fn), function=function, donated=())
    options, client = (fn.options, fn.client) if isinstance(fn, Jitted) else (None, None)
    return Jitted(outer, options, client, integers_may_be_static=True)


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
    """Compile a NumPy function, for its dtypes and shapes, or for a range of sizes that vary.

    The values of the arguments in `static_argnums` are compiled in. The arrays in those of
    `donate_argnums` are updated in place. `assume_pure` lets an impure function be traced.
    """
    static = calls.positions(static_argnums, "static_argnums")
    donated = calls.positions(donate_argnums, "donate_argnums")
    calls.check_apart(static, donated)
    settings = Options.of(options)

    def decorate(function: Callable[..., Any]) -> Jitted:
        return Jitted(Traceable(function, static, donated, assume_pure), settings, client)

    return decorate if fn is None else decorate(fn)
