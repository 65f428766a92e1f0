"""Calls through the C ABI with every array between guard pages, here or in another process.

This imports no compiler, so that it can share a process with PoCL.
"""

import ctypes
import math
import mmap
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import numpy as np

from fusery import runtime
from fusery.graph import Spec
from fusery.graph.spec import INT64
from fusery.runtime import abi
from fusery.sizes import largest, substitute


def guarded(shape, dtype):
    """An array that ends where a page begins that may be neither read nor written."""
    nbytes = math.prod(shape) * dtype.itemsize
    room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    pages[:] = 0xFF
    for start in (0, mmap.PAGESIZE + room):
        guard = ctypes.c_void_p(pages.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    end = mmap.PAGESIZE + room
    return pages[end - nbytes : end].view(dtype).reshape(shape), pages.ctypes.data + end - nbytes


def guarded_call(program, sizes, passed):
    """The status and the outputs. `sizes` are the given dims, and what the others must come to."""
    library, manifest, slots = (
        program._callee.library,
        program.manifest,
        len(program.manifest.inputs),
    )
    dims = dict(zip(manifest.dims, sizes))
    given = np.array([dims[dim] for dim in manifest.given_dims], INT64)
    arrays = (
        program._callee.fixed | {x.slot: a for x, a in zip(program.ports, passed)} | {slots: given}
    )
    inputs, kept = (ctypes.c_void_p * (slots + 1))(), {}
    for slot, array in arrays.items():
        if slot is not None:
            kept[slot], inputs[slot] = guarded(array.shape, array.dtype)
            kept[slot][...] = array
    specs = [*manifest.outputs, Spec(len(manifest.defined_dims), INT64)]
    shapes = [[max(largest(substitute(n, dims)), 0) for n in spec.shape] for spec in specs]
    outputs = [guarded(shape, spec.dtype) for shape, spec in zip(shapes, specs)]
    for index, slot in manifest.donated:
        outputs[index] = kept[slot], inputs[slot]
    arena_bytes = library.arena_bytes(library.runtime.table, abi.RUN)
    arena, start = guarded([-(-arena_bytes // 64) * 64], np.dtype("u1"))
    addresses = (ctypes.c_void_p * len(outputs))(*(address for _, address in outputs))
    call = abi.Call(inputs, addresses, program.prepared.ctypes.data, start, arena.nbytes)
    status = library.run(library.runtime.table, call)
    *results, found = (array for array, _ in outputs)
    assert status or found.tolist() == [dims[dim] for dim in manifest.defined_dims]
    return status, results


@contextmanager
def loaded_elsewhere(artifact, graph, environment):
    """`guarded_call` of a build that another process has loaded. It must write no complaint."""
    with tempfile.TemporaryFile() as complaints:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": complaints}
        command = [sys.executable, "-m", __name__]
        with subprocess.Popen(command, env=os.environ | environment, **pipes) as child:

            def ask(*message):
                _send(message, child.stdin)
                answer = pickle.load(child.stdout) if child.stdout.peek() else None
                complaints.seek(0)
                assert not (text := complaints.read().decode()) and answer, text or child.wait()
                return answer

            ask(artifact, graph.binding, dict(graph.weights))
            yield ask


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


if __name__ == "__main__":
    questions, answers = sys.stdin.buffer, sys.stdout.buffer
    program = runtime.load(*pickle.load(questions))
    _send("loaded", answers)
    while questions.peek():
        _send(guarded_call(program, *pickle.load(questions)), answers)
