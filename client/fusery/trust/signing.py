"""Signed statements, as JSON values: `{"statement": {...}, "signatures": {key: signature}}`.

Keys are Ed25519, in hexadecimal. A statement names its kind, so one cannot pass for another.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey

from fusery.documents import Data, canonical_json, check_version
from fusery.errors import ArgumentError, FormatError, IntegrityError, UntrustedError

VERSION = 1


class Signer:
    def __init__(self, secret: str) -> None:
        self._key = SigningKey(bytes.fromhex(secret))
        self.public = bytes(self._key.verify_key).hex()

    def sign(self, message: bytes) -> str:
        return self._key.sign(message).signature.hex()


def sign(kind: str, fields: Data, signers: Iterable[Signer]) -> Data:
    statement = {"format": f"fusery.{kind}", "version": VERSION, **fields}
    message = canonical_json(statement)
    return {"statement": statement, "signatures": {s.public: s.sign(message) for s in signers}}


def verify(kind: str, signed: Any, trusted: Collection[str], what: str) -> Data:
    """The fields of a statement, if a trusted key has signed it. `what` names it in errors."""
    try:
        statement, signatures = signed["statement"], signed["signatures"]
        known = [key for key in signatures if key in trusted]
        message = canonical_json(statement)
        intact = all(is_valid(_unhex(key), message, _unhex(signatures[key])) for key in known)
    except (KeyError, TypeError, ValueError, RecursionError):
        intact = False
    if not intact:
        raise IntegrityError(
            f"{what} does not match its signature", hint="it was changed after it was signed"
        )
    if not known:
        raise UntrustedError(
            f"no trusted key has signed {what}",
            hint="if you trust its signer, add that key to FUSERY_TRUSTED_KEYS",
            details={"signed_by": list(signatures)},
        )
    if not isinstance(statement, dict) or statement.get("format") != f"fusery.{kind}":
        raise IntegrityError(f"{what} carries the signature of something else")
    check_version(statement, f"fusery.{kind}", VERSION)
    return {name: value for name, value in statement.items() if name not in ("format", "version")}


def is_valid(key: bytes, message: bytes, signature: bytes) -> bool:
    try:
        VerifyKey(key).verify(message, signature)
    except (BadSignatureError, ValueError):
        return False
    return True


def follow(pinned: Data, history: Sequence[Any]) -> Data:
    """Bring `{"generation", "keys"}` up to date, by the changes that trusted keys have signed."""
    for signed in history:
        if signed["statement"]["generation"] > pinned["generation"]:
            with suppress(IntegrityError, FormatError):
                pinned = verify("keys", signed, pinned["keys"], "a change of keys")
    return pinned


def parse_keys(text: str, setting: str) -> list[str]:
    """The keys in a setting, between commas or white space. No error repeats them."""
    keys = text.lower().replace(",", " ").split()
    if not keys or not all(re.fullmatch("[0-9a-f]{64}", key) for key in keys):
        raise ArgumentError(
            f"{setting} does not hold keys",
            hint="give keys of 64 hex digits, between commas; see `fusery keys --help`",
        )
    return keys


def _unhex(text: str) -> bytes:
    """Only one spelling is taken, so that no byte of a signed document can change unnoticed."""
    data = bytes.fromhex(text)
    if data.hex() != text:
        raise ValueError("not lower-case hexadecimal")
    return data
