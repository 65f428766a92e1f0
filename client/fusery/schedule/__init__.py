"""Schedules: Transform-dialect scripts with their choices left in them."""

from fusery.schedule.choices import Choice, Constraint
from fusery.schedule.dsl import (
    alternatives,
    canonicalize,
    constrain,
    define,
    fuse,
    fuse_into,
    hoist,
    interchange,
    knob,
    match,
    peel,
    tile,
    transform,
    unroll,
    vectorize,
)
from fusery.schedule.resolvers import Resolver, Solution, Solver
from fusery.schedule.script import Analysis, ResolvedSchedule, Schedule

__all__ = [
    "Analysis",
    "Choice",
    "Constraint",
    "ResolvedSchedule",
    "Resolver",
    "Schedule",
    "Solution",
    "Solver",
    "alternatives",
    "canonicalize",
    "constrain",
    "define",
    "fuse",
    "fuse_into",
    "hoist",
    "interchange",
    "knob",
    "match",
    "peel",
    "tile",
    "transform",
    "unroll",
    "vectorize",
]
