"""The signatures that travel in a `.fsy` file, and the check of one against the pinned keys."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from fusery import signing
from fusery.artifact import canonical_json
from fusery.errors import IntegrityError, UntrustedError
from fusery.graph.serialize import parse_json
from fusery.protocol import Data
from fusery.releases.document import Release
from fusery.trust import pinned_keys

if TYPE_CHECKING:
    from fusery.bundle import Bundle

_RELEASE, _RELEASE_SIGNATURE, _SIGNATURES = "release", "release.signature", "manifest.signatures"


def of_release(release: Release, signature: Data) -> dict[str, bytes]:
    return {_RELEASE: release.to_bytes(), _RELEASE_SIGNATURE: canonical_json(signature)}


def of_manifests(signatures: Iterable[Data]) -> dict[str, bytes]:
    return {_SIGNATURES: canonical_json({s["statement"]["manifest"]: s for s in signatures})}


def check(bundle: "Bundle", weights: str | None, tied: dict[str, str]) -> None:
    """With FUSERY_TRUSTED_KEYS, refuse a file unless one of those keys vouches for it."""
    if (keys := pinned_keys()) is None:
        return
    if _RELEASE in bundle.attachments:
        _check_release(bundle, weights, tied, keys)
        return
    signatures = parse_json(bundle.attachments.get(_SIGNATURES, b"{}"), "its signatures")
    for artifact in (each for variant in bundle.variants for each in variant.artifacts.values()):
        name = artifact.manifest.digest
        if name not in signatures:
            raise UntrustedError(
                "its code is not signed, and FUSERY_TRUSTED_KEYS is set",
                hint="pull it from a service whose key you trust",
            )
        if signing.verify("artifact", signatures[name], keys, "its code")["manifest"] != name:
            raise IntegrityError("its signature is that of other code")


def _check_release(
    bundle: "Bundle", weights: str | None, tied: dict[str, str], keys: list[str]
) -> None:
    release = Release.from_bytes(bundle.attachments[_RELEASE])
    signature = parse_json(bundle.attachments[_RELEASE_SIGNATURE], "its signature")
    signed = signing.verify("release", signature, keys, "its release")
    fits = signed == release.statement() and len(bundle.variants) == len(release.variants)
    for variant, shape in zip(bundle.variants, release.variants):
        manifests = {target: each.manifest.digest for target, each in variant.artifacts.items()}
        fits &= variant.binding == shape.binding and manifests.items() <= shape.manifests.items()
    if not fits or (weights, tied) not in [(None, {}), (release.weights, release.tied)]:
        raise IntegrityError(
            f"it is not the release of {release.name} that was signed", hint="pull it again"
        )
