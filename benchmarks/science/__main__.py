"""Time scientists' programs, unedited, beside NumPy, Numba and JAX.

Fusery's first call includes its compile, unless a cache holds the build. The exit status is 1 if
Fusery fails or disagrees.
"""

import sys
from functools import partial

from benchmarks import command
from benchmarks.science import session

parser = command.Parser("benchmarks.science", __doc__, session.PROGRAMS)
parser.add_argument(
    "--without", nargs="+", default=[], type=str.lower, choices=["fusery", "numba", "jax"]
)
options = parser.read()
sys.exit(command.run(partial(session.rows, without=options.without), options, session.SETTINGS))
