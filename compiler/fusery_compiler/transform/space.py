"""The candidates of a script: every way through its choices that its constraints allow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlir import ir

from fusery.errors import ScheduleError
from fusery.schedule.choices import Choice, Selection
from fusery_compiler.ir.context import invalid
from fusery_compiler.transform.outline import (
    Branch,
    Constant,
    Constrain,
    Forward,
    Knob,
    Step,
    Switch,
)
from fusery_compiler.transform.smt import Undecided, Violated

_MAX_PATHS = 200_000  # constraints may reject nearly all of an enormous space


@dataclass
class Path:
    """One way through a script, as far as it has gone."""

    ahead: list[Step]  # the next step is the last
    selections: dict[str, Selection] = field(default_factory=dict)
    values: dict[ir.Value, Selection] = field(default_factory=dict)
    # What resolving has to write: a selection, or a constraint's results, or why it has none.
    passed: list[tuple[Knob | Branch | Constrain, Selection]] = field(default_factory=list)
    violated: Constrain | None = None

    def choosing(self, name: str, selection: Selection) -> "Path":
        return replace(
            self,
            ahead=list(self.ahead),
            selections={**self.selections, name: selection},
            values=dict(self.values),
            passed=list(self.passed),
        )

    def advance(self) -> Choice | None:
        """Go on until the end, a violated constraint, or a choice that has yet to be made."""
        while self.ahead and not self.violated:
            step = self.ahead[-1]
            if isinstance(step, Knob | Branch) and step.choice.name not in self.selections:
                return step.choice
            self._take(self.ahead.pop())
        return None

    def _take(self, step: Step) -> None:
        match step:
            case Constant(result, value):
                self.values[result] = value
            case Forward(sources, targets):
                self.values.update(zip(targets, [self.values.get(value) for value in sources]))
            case Knob(op, choice):
                self.values[op.result] = _offered(op, choice, self.selections[choice.name])
                self.passed.append((step, self.values[op.result]))
            case Branch(op, choice, regions):
                region = _offered(op, choice, self.selections[choice.name])
                self.passed.append((step, region))
                self.ahead += reversed(regions[region])
            case Switch(op, choice, regions) if self.values.get(op.operands[0]) is not None:
                self.ahead += reversed(regions[_offered(op, choice, self.values[op.operands[0]])])
            case Switch(_, _, regions):
                # The payload decides, so any region may run, and what they yield is unknown.
                self.ahead += reversed([inner for region in regions for inner in region[:-1]])
            case Constrain():
                self._constrain(step)

    def _constrain(self, step: Constrain) -> None:
        try:
            results = step.formula([self.values.get(operand) for operand in step.op.operands])
        except Violated:
            self.violated = step
        except Undecided as reason:
            self.passed.append((step, reason))
        else:
            self.values.update(zip(step.op.results, results))
            self.passed.append((step, results))


def flattened(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, an alternatives before those inside it."""
    pending = list(reversed(steps))
    while pending:
        step = pending.pop()
        yield step
        if isinstance(step, Branch | Switch):
            pending += reversed([inner for region in step.regions for inner in region])


def explore(
    steps: Sequence[Step], offer: Callable[[Choice], Sequence[Selection]]
) -> Iterator[Path]:
    """Every path that `offer` allows, violated ones too. The last choice varies fastest."""
    pending = [Path(list(reversed(steps)))]
    for _ in range(_MAX_PATHS):
        if not pending:
            return
        path = pending.pop()
        choice = path.advance()
        if choice is None:
            yield path
        else:
            pending += [path.choosing(choice.name, option) for option in reversed(offer(choice))]
    raise ScheduleError(
        f"gave up after {_MAX_PATHS} partial candidates", hint="list fewer knobs or options"
    )


def every_option(choice: Choice) -> Sequence[Selection]:
    if choice.selected is not None:
        return [choice.selected]
    if choice.options is None:
        raise ScheduleError(
            f"knob '{choice.name}' does not list its options",
            hint="write them as an array: options = [8, 16]",
            where=choice.location,
        )
    return choice.options


def follow(steps: Sequence[Step], selections: Mapping[str, Selection]) -> Path:
    """The one path that `selections`, and those that the script has made itself, describe."""

    def offer(choice: Choice) -> list[Selection]:
        selection = selections.get(choice.name, choice.selected)
        if selection is None:
            options = "" if choice.options is None else f" from {list(choice.options)}"
            raise ScheduleError(
                f"nothing is selected for '{choice.name}'",
                hint=f"choose it{options} with resolve({{...}}), or --choose {choice.name}=VALUE",
                where=choice.location,
            )
        return [list(selection) if isinstance(selection, tuple) else selection]

    return next(explore(steps, offer))


def _offered(op: ir.Operation, choice: Choice, selection: Selection) -> Selection:
    """The option that a selection stands for. True is not 1, though 2 is 2.0."""
    if choice.options is None:
        return selection
    for option in choice.options:
        if option == selection and isinstance(option, bool) == isinstance(selection, bool):
            return option
    raise invalid(op, f"'{choice.name}' is one of {list(choice.options)}, not {selection!r}")
