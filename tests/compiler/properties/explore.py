"""The long run of the property test, which outlives crashes and prints each failure shrunk.

python -m tests.compiler.properties.explore FIRST_SEED LAST_SEED [--gradients]
"""

import argparse
import multiprocessing
import sys
import traceback

from fusery_compiler.passes import optimize
from tests.compiler.properties.checks import disagreement, gradients, report
from tests.compiler.properties.random_graphs import Case, random_case
from tests.compiling import run_compiled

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


def backward_case(seed):
    """The gradients of a random graph, spelled out so that the interpreter can judge them."""
    case = gradients(random_case(seed, smooth=True), seed)[2]
    return Case(optimize(case.graph), case.values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--gradients", action="store_true", help="compile backward passes")
    arguments = parser.parse_args()
    failures = 0
    for seed in range(arguments.first, arguments.last + 1):
        case = backward_case(seed) if arguments.gradients else random_case(seed)
        if problem := report(case, run_compiled, judged_in_a_child):
            failures += 1
            print(f"seed {seed}: {problem}\n", flush=True)
    print(f"{failures} of {arguments.last + 1 - arguments.first} graphs failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
