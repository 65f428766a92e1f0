"""The thin client's check of a signature, against libsodium's."""

import hashlib
import random

import pytest
from nacl.signing import SigningKey

from fusery import ed25519, signing
from fusery.errors import IntegrityError

P, ORDER = 2**255 - 19, 2**252 + 27742317777372353535851937790883648493


def verdict(key, message, signature):
    ours = ed25519.is_valid(key, message, signature)
    assert ours == signing.is_valid(key, message, signature)
    return ours


def encoded(number):
    return number.to_bytes(32, "little")


def signed(seed):
    picker = random.Random(seed)
    secret, message = SigningKey(picker.randbytes(32)), picker.randbytes(seed)
    return bytes(secret.verify_key), message, secret.sign(message).signature


def test_a_signature_holds_until_a_bit_of_it_or_its_key_or_its_message_changes():
    picker = random.Random(0)
    for seed in range(1, 33):
        parts = signed(seed)
        assert verdict(*parts)
        for which in range(3):
            changed = [bytearray(part) for part in parts]
            changed[which][picker.randrange(len(parts[which]))] ^= 1 << picker.randrange(8)
            assert not verdict(*map(bytes, changed))


def test_a_signature_has_one_spelling():
    key, message, signature = signed(0)
    wrapped = signature[:32] + encoded(int.from_bytes(signature[32:], "little") + ORDER)
    for other in (wrapped, signature + b"\0", signature[:-1], b""):
        assert not verdict(key, message, other)
    assert not verdict(key + b"\0", message, signature)


def test_points_of_small_order_sign_nothing():
    base = encoded(4 * pow(5, -1, P) % P)
    for y in (0, 1, P - 1, P, P + 1):
        for key in (encoded(y), encoded(y + 2**255)):
            for message in (b"a", b"b", b"c", b"d"):
                assert not verdict(key, message, base + encoded(1))
    # The equation holds for a neutral R, with S = k·a.
    k = int.from_bytes(hashlib.sha512(encoded(1) + base).digest(), "little")
    assert not verdict(base, b"", encoded(1) + encoded(k % ORDER))


def test_statements_are_checked_without_libsodium(monkeypatch):
    signer = signing.Signer("ab" * 32)
    good = signing.sign("a", {"x": 1}, [signer])
    monkeypatch.setattr(signing, "_has_libsodium", lambda: False)
    assert signing.verify("a", good, [signer.public], "it") == {"x": 1}
    with pytest.raises(IntegrityError):
        signing.verify("a", good | {"statement": {"x": 2}}, [signer.public], "it")
