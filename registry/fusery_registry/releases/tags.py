"""Tags and revocations. Neither has a record of its own: each is its latest entry in the log.

A move's `back` is the number of the entry that a rollback from it returns to.
"""

import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from fusery.documents import Data
from fusery.errors import (
    ConflictError,
    IntegrityError,
    NotFoundError,
    RevokedError,
    UnavailableError,
)
from fusery.formats.names import project_of
from fusery.formats.release import Release
from fusery.service.answers import TagPage
from fusery.service.calls import Conditional
from fusery_registry.audit import Audit, Snapshot, Subject, named
from fusery_registry.releases.catalog import Releases
from fusery_registry.releases.sweep_lease import SweepLease

ABSENT = "none"  # what a conditional move expects of a tag that does not exist

_REPEATS_SOUGHT = 16  # how many of a tag's moves are searched for a request that comes again
_PATIENCE_S = 40.0


class _Sweeping(Exception):
    pass


def revocations(snapshot: Snapshot, manifests: Iterable[str]) -> list[Data]:
    """The entries by which any of the manifests stands revoked."""
    found = (snapshot.latest(Subject("revocation", manifest)) for manifest in set(manifests))
    return list({e["number"]: e for e in found if e and e["action"] == "revoke"}.values())


def page(snapshot: Snapshot, names: Iterable[str], limit: int) -> TagPage:
    """The first of those tags that exist, each as its latest move."""
    latest = (snapshot.latest(named("tag", name)) for name in names)
    found = list(itertools.islice((e for e in latest if e and e["release"]), limit + 1))
    return {"tags": found[:limit], "next": found[limit - 1]["tag"] if found[limit:] else None}


class Tags:
    """Each change returns the entry that the tag then stands at, and the log up to there."""

    def __init__(self, audit: Audit, releases: Releases) -> None:
        self.audit, self.releases = audit, releases

    def move(
        self, tag: str, release: Release, request: Conditional, who: str
    ) -> tuple[Data, Snapshot]:
        def decide(snapshot: Snapshot, current: Data | None) -> Data | None:
            contents = self._admit(snapshot, release)
            self.releases.put(release)
            if current and current["release"] == release.digest:
                return None
            return contents | {"back": current and current["number"]}

        return self._change("tag", tag, request, who, decide)

    def roll_back(self, tag: str, request: Conditional, who: str) -> tuple[Data, Snapshot]:
        def decide(snapshot: Snapshot, current: Data | None) -> Data:
            back = existing(tag, current)["back"]
            if back is None:
                raise ConflictError(
                    f"{tag} has no earlier release to roll back to",
                    hint=f"`fusery history {tag}` lists its moves, and `fusery tag` goes to any",
                )
            earlier = snapshot.entry(back)
            release = self.releases.get(earlier["project"], earlier["release"])
            return self._admit(snapshot, release) | {"back": earlier["back"]}

        return self._change("rollback", tag, request, who, decide)

    def delete(self, tag: str, request: Conditional, who: str) -> tuple[Data, Snapshot]:
        def decide(snapshot: Snapshot, current: Data | None) -> Data:
            existing(tag, current)
            return {"release": None}

        return self._change("untag", tag, request, who, decide)

    def _admit(self, snapshot: Snapshot, release: Release) -> Data:
        if SweepLease(snapshot.store).held():
            raise _Sweeping
        for entry in revocations(snapshot, release.manifests):
            raise RevokedError.of(entry, hint="point the tag at another release with `fusery tag`")
        return self.releases.check_whole(release)

    def _change(
        self,
        action: str,
        tag: str,
        request: Conditional,
        who: str,
        decide: Callable[[Snapshot, Data | None], Data | None],
    ) -> tuple[Data, Snapshot]:
        subject, request_id = named("tag", tag), request.request_id

        def attempt(snapshot: Snapshot) -> Data | None:
            moves = _recent_moves(snapshot, subject, action == "tag" and not request.expect)
            if request_id and any(move["request_id"] == request_id for move in moves):
                return None
            current = moves[0] if moves and moves[0]["release"] else None
            was = current and current["release"]
            if request.expect not in (None, was or ABSENT):
                raise ConflictError(
                    f"{tag} is at {was}" if was else f"{tag} does not exist",
                    hint=f"that is not what was expected; see `fusery history {tag}`",
                    details={"current": was},
                )
            fields = decide(snapshot, current)
            common = {"tag": tag, "project": project_of(tag), "was": was, "request_id": request_id}
            return fields and fields | common

        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            with suppress(_Sweeping):
                snapshot = self.audit.append(action, who, attempt)
                moves = _recent_moves(snapshot, subject, forgiving=True)
                own = (move for move in moves if request_id and move["request_id"] == request_id)
                return next(own, moves[0]), snapshot
            time.sleep(0.05)
        raise UnavailableError("garbage collection is under way", hint="try again")


def existing(tag: str, entry: Data | None) -> Data:
    if entry is None or entry["release"] is None:
        raise NotFoundError(f"there is no tag {tag}", hint="`fusery tag` lists them")
    return entry


def _recent_moves(snapshot: Snapshot, subject: Subject, forgiving: bool) -> list[Data]:
    """If `forgiving`, even the latest may be damaged: a plain move does not depend on it."""
    moves: list[Data] = []
    try:
        for move in itertools.islice(snapshot.select(subject), _REPEATS_SOUGHT):
            moves.append(move)
    except IntegrityError:
        if not (moves or forgiving):
            raise
    return moves
