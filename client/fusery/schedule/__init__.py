"""Schedules: Transform-dialect scripts with their choices left in them."""

from typing import TYPE_CHECKING

from fusery.schedule.choices import Choice as Choice, Constraint as Constraint
from fusery.schedule.dsl import (
    alternatives as alternatives,
    canonicalize as canonicalize,
    constrain as constrain,
    define as define,
    fuse as fuse,
    fuse_into as fuse_into,
    hoist as hoist,
    interchange as interchange,
    knob as knob,
    match as match,
    peel as peel,
    tile as tile,
    transform as transform,
    unroll as unroll,
    vectorize as vectorize,
)
from fusery.schedule.resolvers import Resolver as Resolver, Solution as Solution, Solver as Solver
from fusery.schedule.script import (
    Analysis as Analysis,
    ResolvedSchedule as ResolvedSchedule,
    Schedule as Schedule,
)

if not TYPE_CHECKING:  # so that `import *` leaves out submodules, such as `script`
    __all__ = [name for name, value in vars().items() if callable(value)]
