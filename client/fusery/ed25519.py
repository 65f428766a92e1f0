"""Checking Ed25519 signatures (RFC 8032), to the same verdicts as libsodium.

libsodium's binding would be 6 MB of the thin client, which checks two signatures in a load and
makes none. A service has it, and signs with it. No secret passes through this code.
"""

import hashlib
from typing import TypeAlias

_P = 2**255 - 19
_ORDER = 2**252 + 27742317777372353535851937790883648493  # of the base point
_D = -121665 * pow(121666, -1, _P) % _P

_Point: TypeAlias = tuple[int, int, int, int]  # (X, Y, Z, T): x = X/Z, y = Y/Z and xy = T/Z

_NEUTRAL: _Point = (0, 1, 1, 0)
_BASE_X = 15112221349535400772501151409588531511454012693041857206046113283949847762202
_BASE_Y = 4 * pow(5, -1, _P) % _P
_BASE: _Point = (_BASE_X, _BASE_Y, 1, _BASE_X * _BASE_Y % _P)


def is_valid(key: bytes, message: bytes, signature: bytes) -> bool:
    """Whether S·B - k·A is R, for the key A, the signature (R, S), and k a hash of it all."""
    if (len(key), len(signature)) != (32, 64):
        return False
    a, r, s = _decode(key), signature[:32], _number(signature[32:])
    if a is None or s >= _ORDER or _has_small_order(a):
        return False
    k = _number(hashlib.sha512(r + key + message).digest()) % _ORDER
    found = _combine(s, k, (-a[0], a[1], a[2], -a[3]))
    return _encode(found) == r and not _has_small_order(found)


def _combine(s: int, k: int, point: _Point) -> _Point:
    """s·B + k·point, in one pass over the bits of both."""
    terms, total = [None, _BASE, point, _add(_BASE, point)], _NEUTRAL
    for bit in reversed(range(max(s, k).bit_length())):
        total = _add(total, total)
        if term := terms[(s >> bit & 1) + 2 * (k >> bit & 1)]:
            total = _add(total, term)
    return total


def _add(p: _Point, q: _Point) -> _Point:
    """The formula is complete: it holds for any two points, equal ones too."""
    a, b = (p[1] - p[0]) * (q[1] - q[0]) % _P, (p[1] + p[0]) * (q[1] + q[0]) % _P
    c, d = 2 * _D * p[3] * q[3] % _P, 2 * p[2] * q[2] % _P
    e, f, g, h = b - a, d - c, d + c, b + a
    return e * f % _P, g * h % _P, f * g % _P, e * h % _P


def _has_small_order(point: _Point) -> bool:
    for _ in range(3):
        point = _add(point, point)
    return point[0] == 0


def _encode(point: _Point) -> bytes:
    inverse = pow(point[2], -1, _P)
    x, y = point[0] * inverse % _P, point[1] * inverse % _P
    return (y | (x & 1) << 255).to_bytes(32, "little")


def _decode(data: bytes) -> _Point | None:
    """The bytes are y, and in their top bit whether x is odd."""
    odd, y = divmod(_number(data), 2**255)
    square = (y * y - 1) * pow(_D * y * y + 1, -1, _P) % _P
    x = pow(square, (_P + 3) // 8, _P)
    if x * x % _P != square:
        x = x * pow(2, (_P - 1) // 4, _P) % _P  # times a root of -1
    if y >= _P or x * x % _P != square or (x == 0 and odd):
        return None
    x = x if x & 1 == odd else _P - x
    return x, y, 1, x * y % _P


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
