"""The pool is sized once in a process, so these each run in a new one."""

import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

from fusery import runtime
from fusery.bundle import Bundle, Variant
from fusery.graph import Spec
from tests.handmade import at, build, launch, layer, plan_of

SIZE = 3001
PRELUDE = f"""
import os, sys, threading, time
import numpy as np, fusery as fy

def threads():
    return len(os.listdir("/proc/self/task"))

run = fy.load(sys.argv[1])
x = np.arange({SIZE}, dtype="float32")
"""


@pytest.fixture(scope="module")
def output_of(tmp_path_factory):
    """Runs code after PRELUDE, in which `run` is the identity, and returns the words it prints."""
    artifact, binding = layer(SIZE)
    zeros = np.zeros(SIZE, "float32")
    path = tmp_path_factory.mktemp("threads") / "model.fsy"
    variant = Variant(binding, {artifact.manifest.target: artifact})
    Bundle([variant], {"w": zeros, "b": zeros}).save(path)

    def execute(code, threads="", first=""):
        script = f"{first}\n{PRELUDE}\n{textwrap.dedent(code)}"
        environment = os.environ | {"FUSERY_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-W", "ignore", "-c", script, path]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return execute


def test_the_pool_follows_the_setting_and_the_affinity(output_of):
    count = "print(threads())"
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert output_of(count, threads="1") == output_of(count, threads="8", first=pin) == ["1"]
    (default,) = output_of(count, threads="nonsense")
    assert 1 <= int(default) <= len(os.sched_getaffinity(0))
    assert output_of(count, threads="1000") == [default]


def test_many_threads_call_at_once_while_the_process_forks(output_of):
    code = """
        wrong = []

        def hammer(offset):
            for step in range(1500):
                given = x + (offset + step)
                if not np.array_equal(run(given), given):
                    wrong.append(step)

        alone = threads()
        callers = [threading.Thread(target=hammer, args=[n]) for n in range(4)]
        for caller in callers:
            caller.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                os._exit(0 if np.array_equal(run(x), x) and threads() == alone else 1)
            wrong += [os.waitpid(child, 0)[1]]
        for caller in callers:
            caller.join()
        print(*wrong)
    """
    assert output_of(code) == ["0"] * 10


def test_idle_workers_sleep_and_wake_again(output_of):
    code = """
        def states():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            return {open(f"/proc/self/task/{task}/stat").read().split()[2] for task in others}

        for _ in range(3):
            print(np.array_equal(run(x), x))
            while states() - {"S"}:
                time.sleep(0.01)
    """
    assert output_of(code) == ["True"] * 3


def test_a_call_releases_the_gil():
    step = launch("wait", 1, at("input"), at("input"), at("input"))
    wait = runtime.load(*build(plan_of([Spec((2,), "int64")], [], [step]), ["flags"]))
    flags = np.zeros(2, "int64")
    caller = threading.Thread(target=wait, args=[flags], daemon=True)
    caller.start()
    while not flags[1]:
        caller.join(0.001)
    assert caller.is_alive()
    flags[0] = 1
    caller.join()
