"""What the search box finds: by part of a name, a target, or the start of a digest."""

import itertools
import re
from dataclasses import dataclass

from fusery.documents import Data
from fusery.formats.names import checked_tag
from fusery.targets import KNOWN
from fusery_registry.access.actor import Actor
from fusery_registry.audit import Snapshot, Subject, named
from fusery_registry.audit.index import SHORT
from fusery_registry.releases.tags import page
from fusery_registry.service import RegistryService
from fusery_registry.service.history import shown

_DIGESTS = ("build", "artifact", "graph", "kernel", "release")
_MOST_READ = 500  # builds that one page looks through for a target


@dataclass(frozen=True)
class Found:
    tags: list[Data]  # the audit entry that each stands at
    builds: list[Data]
    after: str | None = None  # where the next page of tags starts
    before: int | None = None  # and that of builds


def find(service: RegistryService, query: str, before: int | None, after: str, rows: int) -> Found:
    snapshot, words = service.registry.audit.snapshot(), query.lower()
    if re.fullmatch(f"[0-9a-f]{{{SHORT},64}}", words):
        about = snapshot.select(*(Subject(kind, words) for kind in _DIGESTS), before=before)
        entries = list(itertools.islice(about, rows))
        kernel = Subject("kernel", words)  # which many unrelated graphs share
        seen = [e for e in entries if shown(service.actor, e, knows_it=not kernel.concerns(e))]
        moves = [entry for entry in seen if "tag" in entry and entry["release"]]
        builds = [entry for entry in seen if entry["action"] == "build"]
        return Found(moves, builds, None, entries[-1]["number"] if next(about, None) else None)

    names = snapshot.tags(service.actor.project, after and checked_tag(after))
    tags = page(snapshot, (name for name in names if words in name.lower()), rows)
    builds, older = _builds(snapshot, service.actor, words, before, rows)
    return Found(tags["tags"], builds, tags["next"], older)


def _builds(
    snapshot: Snapshot, actor: Actor, words: str, before: int | None, rows: int
) -> tuple[list[Data], int | None]:
    if not any(words in target for target in KNOWN):
        return [], None
    entries = snapshot.select(named("action", "build"), before=before)
    found, last = [], None
    for entry in itertools.islice(entries, _MOST_READ):
        last = entry["number"]
        if words in entry["key"]["target"] and actor.owns(entry["who"]):
            found.append(entry)
        if len(found) == rows:
            break
    return found, last if next(entries, None) else None
