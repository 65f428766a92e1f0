"""Questions that the audit log answers through its index, a page at a time."""

import itertools
import re
from contextlib import suppress

from fusery.documents import Data
from fusery.errors import ArgumentError, NotFoundError
from fusery.formats.names import checked_tag, project_of
from fusery.service.answers import HistoryPage
from fusery.service.calls import GetHistory
from fusery_registry.access.actor import Actor
from fusery_registry.audit import Subject, named
from fusery_registry.audit.index import SHORT
from fusery_registry.registry import Registry

FILTERS = ("tag", "release", "build", "graph", "kernel", "action")  # the most selective first

_OF_BUILDS = ("build", "failure", "tune", "revoke", "reinstate")  # these belong to no project
_MOST_READ = 2000  # a page ends early if so many entries have been passed over


def page(registry: Registry, actor: Actor, query: GetHistory) -> HistoryPage:
    """The entries that meet every filter, newest first, and the `before` of the next page."""
    given = {kind: value for kind in FILTERS if (value := getattr(query, kind))}
    filters = [_subjects(registry, actor, kind, value) for kind, value in given.items()]
    snapshot, before = registry.audit.snapshot(), query.before
    if query.at is not None:
        before = min(before or snapshot.end + 1, snapshot.number_at(query.at) + 1)
    candidates = snapshot.select(*(filters[0] if filters else ()), before=before)
    found, last = [], None
    for entry in itertools.islice(candidates, _MOST_READ):
        visible = shown(actor, entry, knows_it=bool(query.build or query.graph))
        if visible and all(any(each.concerns(entry) for each in either) for either in filters[1:]):
            found.append(entry)
        last = entry["number"]
        if len(found) == query.limit:
            break
    return {"entries": found, "next": last if next(candidates, None) else None}


def shown(actor: Actor, entry: Data, knows_it: bool) -> bool:
    """A build's id opens it, so a project learns of others' builds only by having their graph."""
    if entry["action"] in _OF_BUILDS:
        return knows_it or actor.owns(entry["who"])
    return entry["action"] == "keys" or actor.sees(entry.get("project"))


def manifests_of(registry: Registry, build: str) -> list[str]:
    """Every manifest that was ever made for a build, even if it is no longer in the store."""
    entries = registry.audit.snapshot().select(*_of_build(registry, build))
    manifests = sorted({entry["manifest"] for entry in entries if entry["action"] == "build"})
    if not manifests:
        raise NotFoundError(f"there is no build {build}", hint="`fusery history` lists them")
    return manifests


def _subjects(registry: Registry, actor: Actor, kind: str, value: str) -> list[Subject]:
    """An entry meets a filter if it concerns any of these."""
    if kind == "action":
        return [named(kind, value)]
    if kind == "tag":
        actor.check(project_of(checked_tag(value)))
        return [named("tag" if ":" in value else "model", value)]
    if not re.fullmatch(f"[0-9a-f]{{{SHORT},64}}", value):
        raise ArgumentError(
            f"{value!r:.70} is not the id of a {kind}", hint=f"give {SHORT} to 64 hex digits"
        )
    return _of_build(registry, value) if kind == "build" else [Subject(kind, value)]


def _of_build(registry: Registry, build: str) -> list[Subject]:
    """Its artifacts may have been made for other builds, with more targets or fewer."""
    subjects = [Subject("build", build)]
    with suppress(NotFoundError):
        subjects += [Subject("artifact", key.id) for key in registry.builds.build(build)]
    return subjects
