"""What a service says that a reference means, once it has been checked."""

from dataclasses import dataclass, replace

from fusery.documents import Data, reading
from fusery.errors import IntegrityError
from fusery.formats.names import Reference
from fusery.formats.release import Release
from fusery.service.answers import ReleaseReport
from fusery.service.calls import GetRelease, MoveTag, RollBack
from fusery.service.connection import Connection
from fusery.trust.store import Trust


@dataclass(frozen=True)
class Answer:
    release: Release
    status: Data
    data: ReleaseReport  # as it came, signatures and all

    @staticmethod
    def ask(
        connection: Connection, call: GetRelease | MoveTag | RollBack, patience: float | None = None
    ) -> "Answer":
        name, at = (call.reference, call.at) if isinstance(call, GetRelease) else (call.tag, None)
        trust = connection.trust
        challenge = trust.challenge()
        data = connection.ask(replace(call, **challenge.to_data()), patience)
        with reading("the service's answer"):
            trust.learn(data["keys"])
        answer = Answer.of(data, Reference.of(name), trust, at)
        trust.advance(challenge, answer.status)
        trust.note_revocations(answer.release.manifests, answer.status["revocations"])
        return answer

    @staticmethod
    def of(
        data: ReleaseReport, wanted: Reference, trust: Trust, at: float | None = None
    ) -> "Answer":
        with reading("the service's answer"):
            status = trust.verify("status", data["status"], f"the answer about {wanted}")
            signed = trust.verify("release", data["signature"], f"the release of {wanted}")
            release = Release.from_data(data["release"])
            asked = {"reference": str(wanted), "at": at, "release": release.digest}
            fits = asked.items() <= status.items() and release.fits(wanted)
            if signed != release.statement() or not fits:
                raise IntegrityError(
                    f"the service answered with another release than {wanted}",
                    hint="nothing was loaded; run `fusery verify`",
                )
        return Answer(release, status, data)


def look_up(
    connection: Connection, name: str, at: float | None = None, patience: float | None = None
) -> Answer:
    return Answer.ask(connection, GetRelease(str(Reference.of(name)), at), patience)
