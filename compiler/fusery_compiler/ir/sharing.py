"""How threads share a kernel, by the planner's count of its work and at typical sizes."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

# The speeds of the cores by which a plan is judged
EQUAL_CORES = (1.0,) * 16
MIXED_CORES = (1.0,) * 8 + (0.5,) * 8


@dataclass(frozen=True)
class Sharing:
    """Work is in the units of `Stage.work`."""

    jobs: tuple[tuple[float, ...], ...]  # one after another, each as the work of its tasks

    @property
    def tasks(self) -> int:
        return max(map(len, self.jobs))

    @property
    def work(self) -> float:
        return sum(map(sum, self.jobs))

    @property
    def serial_work(self) -> float:
        return sum(job[0] for job in self.jobs if len(job) == 1)

    def occupied(self, speeds: Sequence[float]) -> float:
        """The work that cores of these speeds could do in the time that this takes on them."""
        return sum(speeds) * sum(_duration(job, speeds) for job in self.jobs)


def _duration(tasks: Sequence[float], speeds: Sequence[float]) -> float:
    """Each task goes to the core that is free first, whether or not it is a fast one."""
    free = [(0.0, core) for core in range(len(speeds))]
    for work in tasks:
        time, core = free[0]
        heapq.heapreplace(free, (time + work / speeds[core], core))
    return max(free)[0]
