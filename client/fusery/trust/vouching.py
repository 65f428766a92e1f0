"""The signatures that travel in a `.fsy` file, and the check of one against the pinned keys."""

from collections.abc import Iterable

from fusery.documents import Data, canonical_json, parse_json
from fusery.errors import IntegrityError, UntrustedError
from fusery.formats.fsy import Contents
from fusery.formats.release import Release
from fusery.trust import signing
from fusery.trust.store import pinned_keys

_RELEASE, _RELEASE_SIGNATURE, _SIGNATURES = "release", "release.signature", "manifest.signatures"


def of_release(release: Release, signature: Data) -> dict[str, bytes]:
    return {_RELEASE: release.to_bytes(), _RELEASE_SIGNATURE: canonical_json(signature)}


def of_manifests(signatures: Iterable[Data]) -> dict[str, bytes]:
    return {_SIGNATURES: canonical_json({s["statement"]["manifest"]: s for s in signatures})}


def check(file: Contents) -> None:
    """With FUSERY_TRUSTED_KEYS, refuse a file unless one of those keys vouches for it."""
    if (keys := pinned_keys()) is None:
        return
    if _RELEASE in file.attachments:
        _check_release(file, keys)
        return
    signatures = parse_json(file.attachments.get(_SIGNATURES, b"{}"), "its signatures")
    for artifact in (each for variant in file.variants for each in variant.artifacts.values()):
        name = artifact.manifest.digest
        if name not in signatures:
            raise UntrustedError(
                "its code is not signed, and FUSERY_TRUSTED_KEYS is set",
                hint="pull it from a service whose key you trust",
            )
        if signing.verify("artifact", signatures[name], keys, "its code")["manifest"] != name:
            raise IntegrityError("its signature is that of other code")


def _check_release(file: Contents, keys: list[str]) -> None:
    release = Release.from_bytes(file.attachments[_RELEASE])
    signature = parse_json(file.attachments[_RELEASE_SIGNATURE], "its signature")
    signed = signing.verify("release", signature, keys, "its release")
    fits = signed == release.statement() and len(file.variants) == len(release.variants)
    for variant, shape in zip(file.variants, release.variants):
        manifests = {target: each.manifest.digest for target, each in variant.artifacts.items()}
        fits &= variant.binding == shape.binding and manifests.items() <= shape.manifests.items()
    weights = file.weights_digest, file.tied
    if not fits or weights not in [(None, {}), (release.weights, release.tied)]:
        raise IntegrityError(
            f"it is not the release of {release.name} that was signed", hint="pull it again"
        )
