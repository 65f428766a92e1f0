"""What the schedules and LLVM need to know about each CPU target."""

from dataclasses import dataclass, replace

from fusery import targets
from fusery.errors import TargetError

KIB = 1024
LAST_CACHE_BYTES = 32 * KIB**2


@dataclass(frozen=True)
class Machine:
    """A typical processor of its target. The caches are those of one core."""

    target: str
    triple: str
    cpu: str
    vector_bytes: int
    vector_registers: int
    fma: bool
    l1_bytes: int
    l2_bytes: int

    @property
    def features(self) -> frozenset[str]:
        return targets.CPU_FEATURES[self.target]

    @property
    def fetches_rows_ahead(self) -> bool:
        """Whether a product's tile gains by prefetching the rows of the next. That is so on Zen 5,
        but costs up to a fifth on Zen 3, whose hardware is left to it."""
        return "avx512f" in self.features

    @property
    def platform(self) -> str:
        return targets.PLATFORMS[self.target]


_X86, _ARM, _MAC = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "arm64-apple-macosx11.0"
_WINDOWS = "x86_64-w64-windows-gnu"
_MACHINES = (
    Machine("x86-64-v2", _X86, "x86-64-v2", 16, 16, False, 32 * KIB, 256 * KIB),
    Machine("x86-64-v3", _X86, "x86-64-v3", 32, 16, True, 32 * KIB, 512 * KIB),
    Machine("x86-64-v3-windows", _WINDOWS, "x86-64-v3", 32, 16, True, 32 * KIB, 512 * KIB),
    Machine("x86-64-v4", _X86, "x86-64-v4", 64, 32, True, 32 * KIB, 1024 * KIB),
    Machine("aarch64", _ARM, "generic", 16, 32, True, 64 * KIB, 512 * KIB),
    Machine("arm64-macos", _MAC, "apple-m1", 16, 32, True, 128 * KIB, 2048 * KIB),
)


def host_machine(target: str) -> Machine:
    """The processor that runs a target's library."""
    return machine(targets.host_of(targets.resolve(target)))


def machine(target: str) -> Machine:
    name = targets.resolve(target)
    for candidate in _MACHINES:
        if candidate.target == targets.EXTENDED.get(name, name):
            return replace(candidate, target=name)
    raise TargetError(f"{name} is not a CPU", hint=f"use one of {', '.join(targets.CPU_TARGETS)}")
