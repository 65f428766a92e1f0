"""On PYTHONPATH, this gives the compiler faults that the size of a kernel sets off."""

import os
import sys
import time
from pathlib import Path


def _add_faults():
    from fusery_compiler import driver

    compile_kernel = driver.compile_kernel

    def faulty(source, target, *arguments, **named):
        if "1237" in source and target != "aarch64":
            os.abort()
        if "1249" in source:  # is held for as long as the gate exists, and says that it came
            gate = Path(os.environ["GATE"])
            gate.with_suffix(".reached").touch()
            while gate.exists():
                time.sleep(0.02)
        return compile_kernel(source, target, *arguments, **named)

    driver.compile_kernel = faulty


if {"fusery_workers.sandbox.server", "replay"} & set(sys.orig_argv):
    _add_faults()
