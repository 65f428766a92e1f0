"""Random Python programs with nested loops, branches, jumps, views and writes.

Their floats are multiples of a quarter and stay small, so every order of operations is exact.
"""

import random
import runpy

import numpy as np

LENGTH, ROWS, COLUMNS = 37, 6, 5
FLOATS, INTEGERS, VECTORS = ["x", "y", "z"], ["p", "q"], ["u", "v"]
MOST_STEPS = 150  # of a nest of loops


def arguments(seed):
    rng = np.random.default_rng(seed)
    a, m = rng.integers(-9, 9, LENGTH) / 4, rng.integers(-9, 9, (ROWS, COLUMNS)) / 2
    return a, m, rng.integers(-4, 5, LENGTH), int(rng.integers(0, 7)), rng.integers(8).item() / 4


class Writer:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []
        self.indices, self.steps, self.counters = [], 1, 0
        self.has_helper = False

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def integer(self, depth=2):
        plain = [*INTEGERS, *self.indices, *self.indices, "n", str(self.random.randint(-2, 5))]
        if not depth or self.random.random() < 0.35:
            return self.pick(*plain)
        a, b = self.integer(depth - 1), self.integer(depth - 1)
        return self.pick(
            f"({a} + {b})",
            f"({a} - {b})",
            f"({a} * {b} % 7)",
            f"({a} // 2)",
            f"({a} ^ {b})",
            f"{self.pick('min', 'max')}({a}, {b})",
            f"abs({a})",
            lambda: f"k[{self.index(LENGTH, depth - 1)}]",
            lambda: f"int({self.number(depth - 1)})",
            lambda: f"({a} if {self.condition(depth - 1)} else {b})",
            f"({a} or {b})",
            f"len(a[{a}:{b}])",
        )

    def index(self, size, depth=1):
        return self.pick(
            f"{self.integer(depth)} % {size}", f"{self.integer(depth)} % {size} - {size}", "0", "-1"
        )

    def span(self):
        """Any slice, which may be empty, reversed or cut short."""
        start, stop = (self.pick("", self.integer(1), self.integer(0)) for _ in range(2))
        return f"{start}:{stop}{self.pick('', '', '', ':2', ':-1', ':-3', ':abs(p) + 1')}"

    def element(self):
        row, column = self.index(ROWS), self.index(COLUMNS)
        return self.pick(
            f"a[{self.index(LENGTH)}]",
            f"s[{self.index(LENGTH)}]",
            f"m[{row}, {column}]",
            f"m[{row}][{column}]",
            f"m.T[{column}, {row}]",
            f"{self.pick(*VECTORS)}[{column}]",
            f"tail[{self.index(8)}]",
            f"box[{self.pick(0, 1)}]",
        )

    def number(self, depth=2):
        if not depth or self.random.random() < 0.25:
            return self.pick(*FLOATS, "t", "0.5", "2", self.element if depth else "-1.25")
        a, b = self.number(depth - 1), self.number(depth - 1)
        return self.pick(
            f"({a} + {b})",
            f"({a} - {b})",
            f"({a} * {self.integer(0)})",
            f"{self.pick('min', 'max')}({a}, {b})",
            f"abs({a})",
            f"math.floor({a})",
            f"float({self.integer(1)})",
            self.element,
            lambda: f"{self.part()}.sum()",
            lambda: f"({a} if {self.condition(depth - 1)} else {b})",
            lambda: f"sum(a[g] for g in range({self.integer(1)} % 5) if k[g] > 0)",
            f"helper(s, {a}, {self.integer(1)})" if self.has_helper else a,
        )

    def part(self):
        return self.pick(
            f"a[{self.span()}]",
            f"s[{self.span()}]",
            f"m[{self.index(ROWS)}, {self.span()}]",
            f"m[{self.index(ROWS)}][{self.span()}]",
            f"m[{self.span()}, {self.index(COLUMNS)}]",
            f"tail[{self.span()}]",
        )

    def vector(self):
        other, row = self.pick(*VECTORS), self.index(ROWS)
        return self.pick(
            f"({other} + {self.number(1)}) % 8",
            f"{other}[::-1].copy()",
            f"m[{row}] - {other} % 3",
            f"m[{row}].copy()",
            self.pick(f"m[{row}]", other, f"np.zeros({COLUMNS})", f"np.ones_like({other})"),
        )

    def condition(self, depth=1):
        relation = self.pick("<", "<=", ">", "==", "!=")
        if not depth or self.random.random() < 0.6:
            term = self.pick(self.integer, self.number) if depth else self.integer(0)
            return f"{term} {relation} {self.integer(0)}"
        a, b = self.condition(depth - 1), self.condition(depth - 1)
        chain = f"{self.integer(0)} < {self.number(1)} {relation} {self.integer(1)}"
        return self.pick(f"({a} and {b})", f"({a} or {b})", f"not ({a})", chain, self.integer(1))

    def write(self, depth, line):
        self.lines.append("    " * depth + line)

    def simple(self):
        x, y = self.random.sample(FLOATS, 2)
        return self.pick(
            lambda: f"{x} = {self.number()} % 16",
            lambda: f"{x} += {self.number(1)} % 4",
            lambda: f"{self.pick(*INTEGERS)} = {self.integer()} % 13 - 3",
            lambda: f"{self.element()} = {self.number()} % 16",
            lambda: f"{self.element()} += {self.number(1)} % 4",
            lambda: f"{self.part()} {self.pick('=', '+=', '-=')} {self.number(1)} % 4",
            lambda: f"{self.pick(*VECTORS)} = {self.vector()}",
            lambda: f"{self.pick(f'm[{self.index(ROWS)}]', 'u[:]', 'v[:]')} = {self.vector()}",
            lambda: "{0}, {1} = {1}, {0}".format(*self.pick((x, y), VECTORS, (self.element(), x))),
            lambda: f"w = {self.part()}; w += 1; {x} = w.sum() % 16",
            lambda: self.pick(f"late = {self.number(1)} % 8", f"box[0] = {x} % 8"),
        )

    def block(self, depth, in_loop, result):
        for _ in range(self.random.randint(1, 4 if depth < 3 else 2)):
            chance = self.random.random() * (1 if depth < 5 else 0.5)
            if chance < 0.55:
                self.write(depth, self.simple())
            elif chance < 0.78:
                self.branch(depth, in_loop, result)
            else:
                self.loop(depth, in_loop, result)

    def branch(self, depth, in_loop, result):
        more = self.pick([], [], ["else"], ["elif"], ["elif", "else"])
        for word in ["if", *more]:
            self.write(depth, "else:" if word == "else" else f"{word} {self.condition()}:")
            self.block(depth + 1, in_loop, result)
            if self.random.random() < (0.4 if in_loop else 0.1):
                self.write(depth + 1, self.pick(result, *["break", "continue"] * 3 * in_loop))

    def loop(self, depth, in_loop, result):
        self.counters += 1
        i, e, end = f"i{self.counters}", f"e{self.counters}", self.integer(1)
        headers = [
            (2, f"for {i} in range(2):"),
            (4, f"for {i} in range(1, 5):"),
            (5, f"for {i} in range({end} % 6):"),
            (6, f"for {i} in range({self.integer(0)} % 4, {end} % 7):"),
            (4, f"for {i} in range({end} % 8, -1, -2):"),
            (4, f"for {i} in reversed(range({end} % 5)):"),
            (6, f"for {i} in range(0, n, abs(q) % 3 + 1):"),
            (3, f"for {i} in (3, -1, 2):"),
            (6, f"for {i}, {e} in enumerate(m):"),
            (6, f"for {e}, {i} in zip(m, k):"),
            *[(LENGTH, f"for {i} in range(len(a)):")] * 3,
            (5, f"while {i} < 5 and {self.condition()}:"),
            (5, "while True:"),
            (LENGTH, f"while {i} < {LENGTH}:"),
        ]
        allowed = [each for each in headers if each[0] * self.steps <= MOST_STEPS]
        if not allowed:
            return self.write(depth, self.simple())
        steps, header = self.random.choice(allowed)
        if header.startswith("while"):
            self.write(depth, f"{i} = 0")
        self.write(depth, header)
        if header.startswith("while"):
            self.write(depth + 1, f"{i} += 1")
        if header == "while True:":
            self.write(depth + 1, f"if {i} > 4 or {self.condition()}: break")
        if e in header:
            self.write(depth + 1, f"{e}[0] = ({e}[1] + x) % 8")
        self.indices.append(i)
        self.steps *= steps
        self.block(depth + 1, True, result)
        self.steps //= steps
        self.indices.pop()
        if self.random.random() < 0.15:
            self.write(depth, "else:")
            self.block(depth + 1, in_loop, result)

    def program(self):
        self.lines += [
            "import math",
            "import numpy as np",
            "def helper(s, x, p):",
            "    for i in range(p % 4):",
            "        if s[i] > x:",
            "            return s[i]",
            "        s[i + 1] = (s[i + 1] + x) % 8",
            "    return x if p > 1 else -x",
            "def program(a, m, k, n, t):",
            f"    x, y, z, p, q = 0, t, a[0], 1, {self.pick('n', 'k[0]', '0')}",
            f"    s, u, v = np.zeros({LENGTH}), m[0].copy(), np.ones({COLUMNS})",
            "    tail, box = a[-16::2], [0.0, t]",
        ]
        self.has_helper = True
        result = "return x, y, z, p, q, s, u.copy(), v.copy(), box[0] + box[1]"
        for _ in range(2):
            self.loop(1, False, result)
            self.block(1, False, result)
        if any("late =" in line for line in self.lines):
            self.write(1, "z = late")  # which not every path has set
        self.write(1, result)
        return "\n".join(self.lines) + "\n"


def load(seed, folder):
    """The function for a seed, whose source is in a file."""
    path = folder / f"program_{seed}.py"
    path.write_text(Writer(seed).program())
    return runpy.run_path(str(path))["program"]
