"""What a service says that a reference means, once it has been checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fusery.documents import Data, reading
from fusery.errors import IntegrityError
from fusery.formats.names import Reference
from fusery.formats.release import Release
from fusery.trust.store import Trust

if TYPE_CHECKING:
    from fusery.client import Client


@dataclass(frozen=True)
class Answer:
    release: Release
    status: Data
    data: Data  # as it came, signatures and all

    @staticmethod
    def ask(
        question: Callable[[Data], Data], wanted: Reference, trust: Trust, at: float | None = None
    ) -> "Answer":
        """`question` sends a request, to which it adds the fields that it is given."""
        challenge = trust.challenge()
        data = question(challenge.to_data())
        with reading("the service's answer"):
            trust.learn(data["keys"])
        answer = Answer.of(data, wanted, trust, at)
        trust.advance(challenge, answer.status)
        trust.note_revocations(answer.release.manifests, answer.status["revocations"])
        return answer

    @staticmethod
    def of(data: Data, wanted: Reference, trust: Trust, at: float | None = None) -> "Answer":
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
    client: "Client", name: str, at: float | None = None, patience: float | None = None
) -> Answer:
    wanted = Reference.of(name)
    return Answer.ask(
        lambda challenge: client._releases.resolve(str(wanted), challenge | {"at": at}, patience),
        wanted,
        client._trust,
        at,
    )
