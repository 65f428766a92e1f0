"""The ways to compile a graph, which must all give the same results."""

from functools import partial

from fusery import targets
from tests.compiling import run_compiled


def run_for(seed):
    """Mostly the defaults; now and then the oldest CPU that runs here, or an option."""
    ways = {
        3: {"target": targets.runnable()[-1]},
        6: {"options": {"fuse": False}},
        9: {"options": {"vectorize": False}},
    }
    return partial(run_compiled, **ways.get(seed % 10, {}))
