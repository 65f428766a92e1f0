"""The long run of the property test, which outlives crashes and prints each failure shrunk.

python -m tests.compiler.properties.explore FIRST_SEED LAST_SEED [--training]
"""

import argparse
import multiprocessing
import sys
import traceback

from tests.compiler.properties.checks import disagreement, report, training_case
from tests.compiler.properties.random_graphs import random_case
from tests.compiler.properties.ways import run_for
from tests.compiling import artifact_of

SECONDS = 120


def judged_in_a_child(case, run):
    def judge():
        try:
            sender.send(disagreement(case, run))
        except Exception:
            sender.send(traceback.format_exc(limit=-3))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=judge)
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS) else f"no result in {SECONDS} s"
    except EOFError:
        child.join()
        return f"the process died with status {child.exitcode}"
    finally:
        child.kill()
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--training", action="store_true", help="with gradients and updates")
    arguments = parser.parse_args()
    artifact_of(random_case(0).graph)  # loads the toolchain once, for all the children
    failures = 0
    for seed in range(arguments.first, arguments.last + 1):
        case = training_case(random_case(seed)) if arguments.training else random_case(seed)
        if problem := report(case, run_for(seed), judged_in_a_child):
            failures += 1
            print(f"seed {seed}: {problem}\n", flush=True)
    print(f"{failures} of {arguments.last + 1 - arguments.first} graphs failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
