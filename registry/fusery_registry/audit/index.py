"""The index of the log: empty keys that follow from entries, so writing one twice does no harm.

An entry has a key under each of its subjects. The key ends with the entry's number, counted
backwards so that a listing starts at the newest, and cut in two so that no folder grows long.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fusery.documents import Data, digest
from fusery.formats.names import NO_PROJECT, model_of, project_of
from fusery_registry.stores import Store

FOLDER, TAGS = "index/subjects", "index/tags"
SHORT = 12  # the digits of a digest by which it is filed, and so the fewest that find it
LAST_NUMBER = 10**12 - 1


class Subject(NamedTuple):
    kind: str
    id: str  # a digest, or its first digits

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self.kind}/{self.id[:2]}/{self.id[2:SHORT]}"

    def key(self, number: int) -> str:
        digits = f"{LAST_NUMBER - number:012}"
        return f"{self.folder}/{digits[:-3]}/{digits[-3:]}"

    def concerns(self, entry: Data) -> bool:
        return any(kind == self.kind and id.startswith(self.id) for kind, id in subjects(entry))

    def numbers(self, store: Store, before: int) -> Iterator[int]:
        return (number_of(item.key) for item in store.list(self.folder, after=self.key(before)))


def named(kind: str, name: str) -> Subject:
    """A subject that has a name and no digest. No name of a user's becomes part of its keys."""
    return Subject(kind, digest(name.encode(errors="replace")))


def subjects(entry: Data) -> list[Subject]:
    found = [named("action", entry["action"])]
    if "tag" in entry:
        found += [named("tag", entry["tag"]), named("model", model_of(entry["tag"]))]
    for kind in ("artifact", "build", "graph", "kernel", "release", "run"):
        ids = [entry.get(kind), *entry.get(f"{kind}s", ())]
        found += [Subject(kind, id) for id in ids if id]
    if entry["action"] in ("revoke", "reinstate"):
        found += [Subject("revocation", manifest) for manifest in entry["manifests"]]
    return found


def keys(entry: Data) -> list[str]:
    names = [tag_key(entry["tag"])] if "tag" in entry else []
    return [*dict.fromkeys(subject.key(entry["number"]) for subject in subjects(entry)), *names]


def number_of(key: str) -> int:
    return LAST_NUMBER - int("".join(key.split("/")[-2:]))


def tag_key(tag: str) -> str:
    return f"{TAGS}/{project_of(tag)}/{tag.rpartition('/')[2]}"


def tag_of(key: str) -> str:
    return key.removeprefix(f"{TAGS}/").removeprefix(f"{NO_PROJECT}/")
