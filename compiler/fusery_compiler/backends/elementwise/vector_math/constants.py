"""π and logarithms, to more bits than any float holds."""

from fractions import Fraction

_BITS = 1400  # reducing the largest float64 by π takes over 1,200


def _arc(inverse: int, sign: int) -> Fraction:
    """atanh(1 / inverse) if sign is 1, and atan(1 / inverse) if it is -1."""
    total, power, k = 0, (1 << _BITS) // inverse, 0
    while power:
        total += sign**k * (power // (2 * k + 1))
        power //= inverse**2
        k += 1
    return Fraction(total, 1 << _BITS)


PI = 16 * _arc(5, -1) - 4 * _arc(239, -1)  # Machin's formula
LN2 = 2 * _arc(3, 1)
LN10 = 3 * LN2 + 2 * _arc(9, 1)
