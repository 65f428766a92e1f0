"""Time `torch.compile` with Fusery and with Inductor.

A training step includes the optimiser's, which is not compiled. An error is the distance from
eager PyTorch, as a share of the largest value. The exit status is 1 if Fusery's is too large.
"""

import sys
from functools import partial

from benchmarks import command
from benchmarks.torch_compile import MODELS, SETTINGS, TRAININGS, Variant, rows

parser = command.Parser("benchmarks.torch_compile", __doc__, MODELS + TRAININGS)
parser.add_argument("--batch", type=int)
parser.add_argument("--size", type=int, help="tokens, or an image's side")
parser.add_argument("--layers", type=int, help="of each stack, in place of the real depth")
parser.add_argument("--steps", type=int, default=Variant.steps, help="whose losses count")
parser.add_argument("--freezing", action="store_true", help="for both backends")
parser.add_argument("--dynamic", action="store_true", help="compile for open sizes")
options = parser.read()
variant = Variant(**{name: getattr(options, name) for name in vars(Variant())})
sys.exit(command.run(partial(rows, variant=variant), options, SETTINGS))
