"""Measure the language model of examples/chat.py beside llama.cpp.

speed    tokens a second for a prompt, for the tokens after it, and late in a conversation
quality  the KL divergence of each narrow format from float32
start    seconds to the first token, cold and from a tag, and peak memory

The exit status is 1 if the engines disagree, or if a format of ours is worse than llama.cpp's.
"""

import pkgutil
import sys

from benchmarks import command
from benchmarks.decoder import ENGINES, FORMATS, PHASES
from examples import chat


def main() -> int:
    parser = command.Parser("benchmarks.decoder", __doc__)
    parser.add_argument("what", nargs="?", default="speed", choices=["speed", "quality", "start"])
    parser.add_argument("--model", default=chat.MODEL, help="a name on the model hub, or a folder")
    for name, choices in (("formats", FORMATS), ("engines", ENGINES), ("phases", PHASES)):
        parser.add_argument(f"--{name}", nargs="+", default=list(choices), choices=choices)
    parser.add_argument("--tokens", type=int, default=4096, help="of text, for quality")
    options = parser.read()
    return int(not pkgutil.resolve_name(f"benchmarks.decoder.{options.what}:report")(options))


if __name__ == "__main__":
    sys.exit(main())
