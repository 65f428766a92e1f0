"""What a service says that a reference means, once it has been checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fusery.errors import IntegrityError, RevokedError
from fusery.graph.serialize import reading
from fusery.protocol import Data
from fusery.releases.document import Release
from fusery.releases.names import Reference
from fusery.trust import Trust

if TYPE_CHECKING:
    from fusery.client import Client


@dataclass(frozen=True)
class Answer:
    release: Release
    status: Data
    data: Data  # as it came, signatures and all

    @staticmethod
    def ask(question: Callable[[int], Data], wanted: Reference, trust: Trust) -> "Answer":
        """`question` takes the number of the latest audit entry that this client has seen."""
        seen = trust.checkpoint()
        data = question(seen["number"] if seen else 0)
        with reading("the service's answer"):
            trust.learn(data["keys"])
        answer = Answer.of(data, wanted, trust)
        trust.advance(seen, answer.status)
        return answer

    @staticmethod
    def of(data: Data, wanted: Reference, trust: Trust) -> "Answer":
        with reading("the service's answer"):
            status = trust.verify("status", data["status"], f"the answer about {wanted}")
            signed = trust.verify("release", data["signature"], f"the release of {wanted}")
            release = Release.from_data(data["release"])
            if not (
                signed == release.statement()
                and (status["reference"], status["release"]) == (str(wanted), release.digest)
                and wanted.name in (None, release.name)
                and wanted.digest in (None, release.digest, *release.builds)
            ):
                raise IntegrityError(
                    f"the service answered with another release than {wanted}",
                    hint="nothing was loaded; run `fusery verify`",
                )
        return Answer(release, status, data)

    def refuse_if_revoked(self) -> None:
        for entry in self.status["revocations"]:
            raise RevokedError.of(entry, hint="roll the tag back, or point it at another release")


def look_up(
    client: "Client", name: str, at: float | None = None, patience: float | None = None
) -> Answer:
    wanted = Reference.of(name)
    return Answer.ask(
        lambda seen: client._releases.resolve(str(wanted), seen, at, patience),
        wanted,
        client._trust,
    )
