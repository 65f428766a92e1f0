"""Prints constraints.txt: the installed version of everything that Fusery and its extras need."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


def pins() -> dict[str, str]:
    extras = metadata.metadata("fusery").get_all("Provides-Extra") or []
    waiting = [("fusery", extra) for extra in extras]
    seen: set[tuple[str, str]] = set()
    while waiting:
        name, extra = item = waiting.pop()
        if item in seen:
            continue
        seen.add(item)
        for requirement in map(Requirement, metadata.requires(name) or []):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                needed = canonicalize_name(requirement.name)
                if needed != "openvino-telemetry":  # which the Makefile uninstalls
                    waiting += [(needed, each) for each in ("", *requirement.extras)]
    # A local version, as in torch's 2.13.0+cpu, would tie the pin to one index.
    return {name: Version(metadata.version(name)).public for name, _ in seen if name != "fusery"}


if __name__ == "__main__":
    print("# Written by `make constraints`.")
    for name, version in sorted(pins().items()):
        print(f"{name}=={version}")
