"""What is kept of a compiler crash: the one call that failed, ready to be run again."""

from pathlib import Path

from fusery.documents import check_version, digest, reading
from fusery_compiler import toolchain
from fusery_registry.stores import Store
from fusery_workers.sandbox import Call, Crash, messages

FORMAT, VERSION = "fusery.reproducer", 1


def keep(store: Store, call: Call, crash: Crash) -> str:
    """Store a reproducer, and say where it is."""
    key = f"reproducers/{digest(messages.dumps(vars(call)))}.json"
    document = {
        "format": FORMAT,
        "version": VERSION,
        "failure": str(crash),
        "output": crash.output,
        "toolchain": toolchain.digest(),
        "call": vars(call),
    }
    store.put(key, messages.dumps(document))
    return store.locate(key)


def read(path: Path) -> Call:
    with reading(str(path)):
        document = messages.loads(path.read_bytes())
        check_version(document, FORMAT, VERSION)
        call = Call(document["call"]["function"], document["call"]["arguments"])
        if not call.function.startswith(("fusery_workers.", "fusery_compiler.")):
            raise ValueError(f"{call.function} is not a step of the compiler")
        return call
