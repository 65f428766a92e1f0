"""The state of one trace: its inputs, what it has read, and what it has done."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fusery.array import Tensor, recording
from fusery.array.layout import dense_strides, strides_of
from fusery.array.memory import ArrayMemory
from fusery.array.tensor import ESCAPED
from fusery.errors import FuseryError, OpenSizeError, TraceError
from fusery.graph import ops
from fusery.graph.interpreter import evaluate
from fusery.graph.node import Node, current_origin
from fusery.graph.primitives import Input
from fusery.graph.spec import Array, Spec
from fusery.sizes import Dim
from fusery.tracing import blame, effects, texts
from fusery.tracing.effects import Effect, ImpureError, Purity
from fusery.tracing.guards import Guards, Provenance, Role
from fusery.tracing.listing import Listing
from fusery.tracing.raising import Failures
from fusery.tracing.ranges import Ranges

_TEXT = (
    "return the array, and format it outside; to show it while tracing, format it in the call of "
    "print itself; if it is an argument, list that in static_argnums"
)


@dataclass
class Entry:
    """One input of the trace."""

    source: Provenance
    value: Array | None  # None if it was given as a Spec
    tensor: Tensor  # what the function was handed
    final: Tensor  # what stands in its place by now
    is_updated: bool = False  # whether it is written to, as an argument that is not donated


class Journal(Protocol):
    """A loop or a branch that is being traced, and that may have to take back what it does."""

    is_traced: bool  # or else it runs as in Python, so far
    can_undo: bool
    born: int

    def note_write(self, memory: ArrayMemory) -> None: ...

    def note_change(self, holder: Any, name: str) -> None: ...


class Mark(NamedTuple):
    """How much a session had noted."""

    limits: int
    texts: int
    frozen: int
    growth: int
    refusal: ImpureError | None


class Session:
    """`reusable` traces are jit's: they check what they read, and are made again if it changes.

    In any other, the arrays that the function captures become weights.
    """

    def __init__(
        self,
        reusable: bool,
        assume_pure: bool = False,
        floats_seen: Mapping[str, Any] | None = None,
    ) -> None:
        self.reusable, self.assume_pure = reusable, assume_pure
        self.floats_seen = floats_seen or {}  # captured floats, as earlier traces found them
        self.floats: dict[str, Any] = {}
        self.names_weights = True
        self.dry_run = False  # whether to stop short of I/O and random numbers all the same
        self.exact = self.trusts_slices = False
        self.ranges: Ranges | None = None  # which opens the axes of arguments
        self.dims: set[Dim] = set()  # those of the arguments
        self.guards = Guards()
        self.texts = texts.Texts()
        self.entries: dict[Node, Entry] = {}
        self.purity = Purity.PURE
        self.shows_layout = False
        self.refusal: ImpureError | None = None
        self.compiled_in: Collection[str] = ()  # the names of arguments that are not to be inputs
        self.may_compile_in = False  # whether a further trace could have more of them
        self.updates_arguments = False  # whether some functions may, without donation
        self.rolls = True  # whether a loop that Python could run may become a traced one
        self.has_loops = False  # in the code of a function that it has met
        self.has_branches = self.has_control = self.has_rolled = False
        self.scopes: list[Journal] = []
        self.loops: set[Node] = set()
        self.unknown: set[Node] = set()
        self.choices: dict[ArrayMemory, tuple[Node, Any, Any]] = {}  # between two arrays
        self.failures = Failures()
        self.frozen: list[Callable[[], None]] = []  # each raises if a container has changed
        self.listing = Listing()
        self.caught: list[str] = []  # classes, by name, that the code around the present catches
        self.steps = 0  # that loops have taken in Python
        self.wasted: Counter[Any] = Counter()  # work on rolling loops in vain, by their code
        self._first_write: Callable[[], None] | None = None
        self._limits: list[Exception] = []
        self._names: set[str] = set()
        self._captured: dict[int, Node] = {}

    @property
    def speculative(self) -> bool:
        return bool(self.ranges and self.ranges.opened)

    @property
    def in_body(self) -> bool:
        return any(scope.is_traced for scope in self.scopes)

    @property
    def last_scope(self) -> int:
        return self.scopes[-1].born if self.scopes else 0

    def is_fine(self) -> Node | None:
        return self.failures.is_fine()

    def again(self, **changes: Any) -> "Session":
        """A new one with the same settings, but for these."""
        other = Session(self.reusable, self.assume_pure, self.floats_seen)
        kept = "dry_run", "exact", "ranges", "compiled_in", "may_compile_in", "updates_arguments"
        other.listing = self.listing
        vars(other).update({name: getattr(self, name) for name in kept}, **changes)
        return other

    @contextmanager
    def running(self) -> Iterator[None]:
        token = recording.active.set(self)
        try:
            yield
        except Exception as error:
            # NumPy hides our refusal to give it a number behind an error of its own.
            if isinstance(error.__cause__, TraceError) and not isinstance(error, FuseryError):
                error.__cause__.hint = ESCAPED
                raise error.__cause__ from None
            if error in self._limits and isinstance(error, FuseryError):
                blame.point_at_caller(error)
            elif not isinstance(error, FuseryError) and not blame.is_deliberate(error):
                self._settle()  # which may well be why it failed
            raise
        finally:
            recording.active.reset(token)
        if self.refusal is not None:  # the function caught it
            raise self.refusal
        self._settle()
        for check in self.frozen:
            check()

    def _settle(self) -> None:
        """Refuse a trace that may have taken a path which the function would not take in NumPy."""
        for limit in self._limits:
            if blame.was_hidden(limit) or (self.speculative and isinstance(limit, OpenSizeError)):
                raise limit
        self.texts.settle()

    def note_limit(self, error: Exception) -> None:
        self._limits.append(error)

    def is_limit(self, error: BaseException | None) -> bool:
        return any(error is limit for limit in self._limits)

    def mark(self) -> Mark:
        counts = len(self._limits), len(self.texts.made), len(self.frozen)
        return Mark(*counts, len(self.listing.growth), self.refusal)

    def forget_since(self, mark: Mark) -> None:
        del self._limits[mark.limits :], self.texts.made[mark.texts :], self.frozen[mark.frozen :]
        del self.listing.growth[mark.growth :]
        self.refusal = mark.refusal

    def check_since(self, mark: Mark) -> None:
        """Raise now what the end of the trace would, while a loop can still be unrolled."""
        if self.refusal is not mark.refusal and self.refusal is not None:
            raise self.refusal
        for limit in filter(blame.was_hidden, self._limits[mark.limits :]):
            raise limit
        for check in self.frozen[mark.frozen :]:
            check()

    def could_compile_in(self, node: Node) -> bool:
        """Whether a further trace could have a value at hand."""
        if not self.may_compile_in:
            return False
        entries = map(self.entries.get, recording.sources_of(node))
        return all(entry is not None and entry.tensor.scalar for entry in entries)

    def add_input(
        self, source: Provenance, spec: Spec, value: Array | None, scalar: bool = False
    ) -> Tensor:
        if self.ranges and value is not None and source.role is not Role.CAPTURED:
            spec = self.ranges.spec(source.name, spec)
        is_weight = source.role is Role.CAPTURED and not self.reusable
        if is_weight and value is not None:
            node = recording.holding(value, self._unique(source) if self.names_weights else None)
        else:
            node = Input(self._unique(source), spec)()
        memory = ArrayMemory(node)
        if value is not None and spec.is_open:
            memory.strides = dense_strides(spec.shape) if value.flags.c_contiguous else None
        elif value is not None:
            memory.strides = strides_of(value)
        tensor = Tensor.over(memory, scalar)
        entry = self.entries[node] = Entry(source, value, tensor, tensor)
        memory.before_write, memory.born = lambda: self._before_write(entry), 0
        return tensor

    def _before_write(self, entry: Entry) -> None:
        role = entry.source.role
        if role is Role.DONATED:
            return
        effect = effects.write(entry.source.name, role is Role.ARGUMENT)
        if role is Role.CAPTURED or self.assume_pure or not self.updates_arguments:
            self.report(effect)
        elif not entry.is_updated:
            entry.is_updated, where = True, current_origin()
            self._first_write = self._first_write or (lambda: self._refuse(effect, where))

    def report_updates(self, result: Any) -> None:
        """Arguments that are not donated may be written by a function with loops, and by a routine
        as BLAS has them, which takes several arrays and returns nothing."""
        arguments = (x for x in self.entries.values() if x.source.role is not Role.CAPTURED)
        is_routine = result is None and sum(not x.tensor.scalar for x in arguments) > 1
        if self._first_write and not (self.has_loops or is_routine):
            self._first_write()

    def add_size(self, source: Provenance, dim: Dim) -> Tensor:
        """An int argument with the bounds of a dim. If it names a size already, it must be that."""
        tensor = self.add_input(source, Spec((), "int64"), None, scalar=True)
        is_new = dim not in self.dims
        self.dims.add(dim)
        size = ops.define_size(tensor.node, dim.max, dim.min, dim.name if is_new else "")
        node = ops.constant(size)
        if not is_new:
            ops.require(ops.require(node, size, dim), dim, size)
        tensor.storage, tensor.weak = ArrayMemory(node if is_new else ops.constant(dim)), True
        return tensor

    def _unique(self, source: Provenance) -> str:
        name = base = source.name or "array"
        count = len(self._names)
        while name in self._names:
            name, count = f"{base}_{count}", count + 1
        self._names.add(name)
        return name

    def capture(self, array: Array) -> Node:
        if id(array) not in self._captured:
            source, spec = self.guards.fixed(array), Spec(array.shape, array.dtype)
            self._captured[id(array)] = self.add_input(source, spec, array).node
        return self._captured[id(array)]

    def may_pin(self, source: Node) -> bool:
        entry = self.entries.get(source)
        if entry is None or entry.value is None:
            return False
        return entry.source.role is Role.CAPTURED and source.spec.kind in "biu"

    def pin(self, inputs: list[Node]) -> dict[Node, Array] | None:
        """Captured integers and masks may decide shapes. jit then checks their elements."""
        values = self._values(inputs, numbers=False)
        self._require(values or {})
        return values

    def value_for_text(self, node: Node) -> Array | None:
        """Text may also be made of jit's numbers, which are then compiled in."""
        if texts.is_for_a_debugger():
            return None
        values = self._values(recording.sources_of(node), numbers=self.reusable)
        if values is not None:
            self.texts.add(lambda: self._require(values))
            return evaluate([node], values)[0]
        error = recording.unknown(node, "text", _TEXT)

        def refuse() -> None:
            raise error

        self.texts.add(refuse)
        return None

    def _values(self, inputs: list[Node], numbers: bool) -> dict[Node, Array] | None:
        values: dict[Node, Array] = {}
        for node in inputs:
            entry = self.entries.get(node)
            if entry is None or entry.value is None:
                return None
            if not (self.may_pin(node) or (numbers and entry.tensor.scalar)):
                return None
            values[node] = entry.value.copy()
        return values

    def _require(self, values: Mapping[Node, Array]) -> None:
        for node, value in values.items():
            self.guards.require_same(self.entries[node].source, value)

    def note_change(self, holder: Any, name: str) -> None:
        """A container from outside is about to change, which a scope may not have come across."""
        for scope in self.scopes:
            scope.note_change(holder, name)

    def note_effect(self, effect: Effect) -> None:
        """It is about to reach the real world, where nothing can take it back."""
        if self.in_body:
            error = TraceError(
                f"the function {effect.action} under a traced condition or in a traced loop",
                hint=effect.advice,
                where=current_origin(),
            )
            raise recording.limit(error)
        for scope in self.scopes:
            scope.can_undo = False

    def note_write(self, memory: ArrayMemory) -> None:
        for scope in self.scopes:
            scope.note_write(memory)
        self.shows_layout = True  # which decides what else the write reaches
        self.purity = max(self.purity, Purity.LOCAL_MUTATION)

    def report(self, effect: Effect, where: str | None = None) -> None:
        """Refuse an effect, unless the user has asked us not to."""
        self.purity = max(self.purity, effect.purity)
        if not self.assume_pure:
            self._refuse(effect, where)

    def use(self, effect: Effect) -> None:
        """Like `report`, for an effect that would reach the real world."""
        self.report(effect)
        if self.dry_run or self.speculative:
            self._refuse(effect)
        self.note_effect(effect)

    def _refuse(self, effect: Effect, where: str | None = None) -> None:
        self.refusal = ImpureError(
            f"the function {effect.action}, and compiled code would not do so again",
            hint=f"{effect.advice}; or pass assume_pure=True to trace it all the same",
            where=where or current_origin(),
            details={"purity": effect.purity.name.lower()},
        )
        raise self.refusal

    def replace(self, source: Provenance, old: Any, new: Any) -> None:
        """The function puts `new` where `old` was, in a container or object from outside."""
        if source.role is Role.DONATED and isinstance(new, Tensor):
            places = [entry for entry in self.entries.values() if entry.tensor is old]
            if places and not old.scalar and new.node.spec == old.node.spec:
                self.note_change(vars(places[0]), source.name)
                places[0].final = new
                return
        effect = effects.write(source.name, source.role is not Role.CAPTURED)
        if source.role is Role.DONATED:
            advice = "only its arrays can be updated, and each keeps its shape and dtype"
            effect = effect._replace(advice=advice)
        self.report(effect)


def current() -> Session | None:
    session = recording.active.get()
    return session if isinstance(session, Session) else None


def refusing_writes(name: str) -> Callable[[], None] | None:
    """For the memory of an argument of which a function is handed only a stand-in."""
    if (trace := current()) is None:
        return None
    effect = effects.write(name, is_argument=True)._replace(advice="work on a .copy() of it")
    return lambda: trace.report(effect)


def required() -> Session:
    """For code that a traced value has led to."""
    if (session := current()) is None:
        raise TraceError("this value is left over from a trace", where=current_origin())
    return session
