"""Fusery beside IREE's Vulkan back end, on the headline workloads and the same device.

Both take and give arrays on the host, except that IREE keeps a training step's parameters on the
device. Each has a process of its own, and they take turns.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from benchmarks import command
from benchmarks.contest import Contest, Row, Settings, disagreement
from benchmarks.engines import FUSERY, Engines, on_fusery
from benchmarks.engines.exports import cached
from benchmarks.engines.ways import ways_of
from benchmarks.stopwatch import Way
from benchmarks.workloads import HEADLINE, WORKLOADS, Training, Workload

SETTINGS = Settings(rounds=3, round_seconds=0.3, compile_seconds=180)


def on_iree(workload: Workload, target: str) -> Callable[..., np.ndarray]:
    from iree import runtime

    from benchmarks.engines import on_iree

    flags = ["--iree-hal-target-device=vulkan", "--iree-input-demote-i64-to-i32"]
    if not isinstance(workload, Training):  # of which O3 makes more than lavapipe can compile
        flags.append("--iree-opt-level=O3")
    flags += [f"--iree-vulkan-target={target}"] * bool(target)
    path = cached(workload, f"vulkan{target}.vmfb", partial(on_iree.compile_with, flags, workload))
    config = runtime.Config("vulkan")
    entry, device = on_iree.load(path, config), config.device

    def to_host(array: runtime.DeviceArray) -> np.ndarray:
        """Its own method copies into a NumPy array, which Vulkan takes only in whole pages."""
        source, done = array._buffer_view.get_buffer(), device.create_semaphore(0)
        staging = device.allocator.allocate_buffer(
            memory_type=int(runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE),
            allowed_usage=int(runtime.BufferUsage.TRANSFER | runtime.BufferUsage.MAPPING_SCOPED),
            allocation_size=source.byte_length(),
        )
        before, after = (runtime.HalFence.create_at(done, number) for number in range(2))
        device.queue_copy(source, staging, wait_semaphores=before, signal_semaphores=after)
        after.wait()
        return staging.map().asarray(array.shape, np.dtype(array.dtype))

    if not isinstance(workload, Training):
        return lambda *arrays: to_host(entry(*arrays))
    parameters = [runtime.asdevicearray(device, array) for array in workload.parameters()]

    def step(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        value, *parameters[:] = entry(*parameters, images, labels.astype(np.int32))
        return to_host(value)

    return step


def prepare(engine: str, workload: Workload, iree_target: str) -> list[Way]:
    if engine == FUSERY:
        return ways_of([on_fusery.loaded(workload, ["vulkan"])], workload)
    return ways_of([on_iree(workload, iree_target)], workload)


def rows(
    names: Sequence[str], engines: Engines, settings: Settings, iree_target: str
) -> Iterator[Row]:
    for name in names:
        contest = Contest(name, engines.of([FUSERY, "iree"]), settings)
        contest.prepare("benchmarks.vulkan:prepare", WORKLOADS[name], iree_target)
        contest.check(disagreement)
        yield contest.run()


def main() -> int:
    parser = command.Parser("benchmarks.vulkan", __doc__, WORKLOADS)
    parser.set_defaults(names=[each.name for each in HEADLINE])
    add = parser.add_argument
    add("--lavapipe", action="store_true", help="use the one that the tests use")
    add("--iree-target", default="", help="its name for the GPU, such as rdna3")
    add("--patience", dest="compile_seconds", type=float, help="seconds to a first result")
    options = parser.read()
    if options.lavapipe:
        from tests import vulkan

        os.environ["VK_ICD_FILENAMES"] = vulkan.lavapipe()["VK_ICD_FILENAMES"]
    return command.run(partial(rows, iree_target=options.iree_target), options, SETTINGS)


if __name__ == "__main__":
    sys.exit(main())
