"""Open sizes in an export: as C functions in model.h, and as lines of model.txt."""

from collections.abc import Mapping, Sequence
from functools import reduce

from fusery.formats.artifact import Manifest
from fusery.graph import Binding, Port, Spec
from fusery.sizes import Dim, dims_in, is_open, largest
from fusery.sizes.expressions import Applied, terms
from fusery.sizes.solving import Solver

LONGEST_TEXT = 255  # that the runner reads
_C_FUNCTIONS = {"min": "model_min", "max": "model_max", "//": "model_divide"}
_OPERATORS = {"min": "<", "max": ">", "//": "/"}
_HELPERS = """\
static inline int64_t model_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t model_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t model_divide(int64_t a, int64_t b) { return b ? a / b - (a % b < 0) : a; }"""


class ExportedSizes:
    """The `dims` are those that the program is given, any others of its inputs, and the defined."""

    def __init__(self, manifest: Manifest, binding: Binding, inputs: Sequence[Port]) -> None:
        self._steps, self.names = manifest.run, dict(zip(manifest.dims, binding.dims))
        self._solver = Solver([port.spec.shape for port in inputs], [port.name for port in inputs])
        count = len(manifest.given_dims)
        self._solver.require(binding.dims[:count])
        self._defined = binding.dims[count:]
        found = dims_in([*binding.dims[:count], *self._solver.steps])
        self._given = [dim for dim in found if dim not in self._defined]
        self.dims = [*self._given, *self._defined]
        self._terms: dict[str, int] = {}  # the number of each line

    def declarations(self, specs: Mapping[str, Sequence[Spec]]) -> list[str]:
        """For model.h. `specs` are those of the inputs and of the outputs, by role."""
        rank = max(spec.ndim for group in specs.values() for spec in group)
        lines = [
            "\n/* Open sizes. Above, an open axis is -1, and `bytes` are for the bounds. Keep the",
            " * values in an int64_t dims[MODEL_DIMS], and set the first MODEL_GIVEN_DIMS. A call",
            " * takes dims as inputs[MODEL_SLOTS], and as outputs[MODEL_OUTPUTS] it takes",
            " * dims + MODEL_GIVEN_DIMS, where it writes those that depend on data. */",
            f"#define MODEL_DIMS {len(self.dims)}",
            f"#define MODEL_GIVEN_DIMS {len(self._given)}",
            f"#define MODEL_MAX_RANK {max(rank, 1)}",
            "typedef struct {\n  const char *name;\n  int64_t min, max;\n} model_dim;",
            "static const model_dim model_dims[] = {",
            *(f'    {{"{dim.name}", {dim.min}, {dim.max}}},' for dim in self.dims),  # identifiers
            "};\n",
            _HELPERS,
        ]
        for role, group in specs.items():
            lines += [
                f"\n/* Writes an {role}'s shape, for dims within their bounds. Gives its bytes. */",
                f"static inline uint64_t model_{role}_shape(int index, const int64_t *dims, "
                "int64_t *shape) {",
                *_switch([self._shape(spec) for spec in group]),
            ]
        rooms = [self._room(spec) for spec in specs["output"]]
        return [
            *lines,
            "\n/* The bytes to give an output: those of its bound, if its size depends on data. */",
            "static inline uint64_t model_output_room(int index, const int64_t *dims) {",
            "  int64_t shape[MODEL_MAX_RANK];",
            *_switch(rooms),
        ]

    def _shape(self, spec: Spec) -> list[str]:
        sizes = [f"model_max({self._c(n)}, 0)" if is_open(n) else n for n in spec.shape]
        factors = [str(spec.dtype.itemsize), *(f"shape[{axis}]" for axis in range(spec.ndim))]
        assignments = [f"shape[{axis}] = {size};" for axis, size in enumerate(sizes)]
        return [*assignments, f"return {' * '.join(factors)};"]

    def _room(self, spec: Spec) -> list[str]:
        if set(dims_in(spec.shape)) & set(self._defined):
            return [f"return {largest(spec.nbytes)};"]
        return ["return model_output_shape(index, dims, shape);"]

    def _c(self, size: int) -> str:
        match size:
            case Dim():
                return f"dims[{self.dims.index(size)}]"
            case Applied(fn=fn, a=a, b=b):
                return f"{_C_FUNCTIONS[fn]}({self._c(a)}, {self._c(b)})"
        products = (
            " * ".join([*map(self._c, factors), *[str(count)] * (count != 1 or not factors)])
            for factors, count in terms(size).items()
        )
        return " + ".join(products) or "0"

    def spelled(self, size: int) -> str:
        """A size in a shape of model.txt. Call this before `listing`."""
        return f"${self._term(size)}" if is_open(size) else str(size)

    def listing(self) -> list[str]:
        """The lines that dims.c reads."""
        dims = [f"{dim.name:.{LONGEST_TEXT}} {dim.min} {dim.max}" for dim in self.dims]
        sources = [
            f"{self.dims.index(dim)} {axis.array} {axis.number} {self._term(a)} {self._term(b)}"
            for dim, (axis, a, b) in self._solver.steps.items()
            if dim in self._given
        ]
        checks = []
        for number, step in enumerate(self._steps):
            if step.condition:
                checks.append(f"{number} {step.condition.at(self.names)!s:.{LONGEST_TEXT}}")
            elif dim := step.bounds and self.names.get(step.bounds, step.bounds):
                checks.append(f"{number} {dim.min} <= {dim.name:.200} <= {dim.max}")
        counts = f"dims {len(dims)} {len(sources)} {len(self._terms)} {len(checks)}"
        return [counts, *dims, *sources, *self._terms, *checks]

    def _term(self, size: int) -> int:
        """The number of a line that computes the size from earlier ones."""
        match size:
            case Dim():
                return self._line("d", self.dims.index(size))
            case Applied(fn=fn, a=a, b=b):
                return self._line(_OPERATORS[fn], self._term(a), self._term(b))
        products = [
            self._chain("*", [*map(self._term, factors), self._line("n", count)])
            for factors, count in terms(size).items()
        ]
        return self._chain("+", products) if products else self._line("n", 0)

    def _chain(self, operator: str, operands: Sequence[int]) -> int:
        return reduce(lambda a, b: self._line(operator, a, b), operands)

    def _line(self, operator: str, a: int, b: int = 0) -> int:
        return self._terms.setdefault(f"{operator} {a} {b}", len(self._terms))


def _switch(cases: Sequence[Sequence[str]]) -> list[str]:
    """The rest of a function that runs the statements of case `index`."""
    lines = ["  (void)dims, (void)shape;", "  switch (index) {"]
    for index, statements in enumerate(cases):
        lines += [f"    case {index}:", *(f"      {each}" for each in statements)]
    return [*lines, "  }", "  return 0;", "}"]
