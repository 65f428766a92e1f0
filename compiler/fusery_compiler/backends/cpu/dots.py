"""Each processor's way to add, in every 32-bit lane, the products of four pairs of bytes."""

from dataclasses import dataclass

from fusery.graph.spec import FLOAT32, INT32, DType
from fusery_compiler.backends.elementwise.number import Number
from fusery_compiler.ir.emitter import Value, names, types
from fusery_compiler.ir.narrow import place_in_word
from fusery_compiler.machines import Machine

_X86_NAMES = {  # by the lanes of a vector
    "maddubs": {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"},
    "madd": {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"},
    "dpbusd": {8: "avx512.vpdpbusd.256", 16: "avx512.vpdpbusd.512"},
}


def widened(word: Number, bits: int, code: int) -> Number:
    """One of the signed codes of each word, or each half float, as float32."""
    if bits < 16:
        word = word << 32 - bits - place_in_word(bits, code) >> 32 - bits
    return word.astype(FLOAT32)


def bytes_of(word: Number, bits: int, quarter: int) -> Number:
    """Four consecutive codes of each word, as its bytes."""
    return word if bits == 8 else (word >> 4 * quarter) & 0x0F0F0F0F


def add_product(total: Number, a: Number, b: Number) -> Number:
    return a.op("math.fma", b, total) if total.scope.has_fma else total + a * b


@dataclass(frozen=True)
class Dot:
    """In plain arithmetic. A few steps are `start`, an `add` for each, and `finish`."""

    a_is_signed: bool

    def start(self, total: Number) -> Number:
        return total

    def add(self, partial: Number, a: Number, b: Number) -> Number:
        for shift in (24, 16, 8, 0):
            partial = partial + (a << shift >> 24) * (b.view(INT32) << shift >> 24)
        return partial

    def finish(self, total: Number, partial: Number) -> Number:
        return partial

    def by_sign(self, a: Number, b: Number) -> list[Value]:
        """The bytes of the unsigned one, and then of the signed one."""
        return [_lanes_of(x, 8) for x in ((b, a) if self.a_is_signed else (a, b))]


class Sdot(Dot):
    def add(self, partial: Number, a: Number, b: Number) -> Number:
        return _call(
            "aarch64.neon.sdot", partial, 32, partial.value, _lanes_of(a, 8), _lanes_of(b, 8)
        )


class Vnni(Dot):
    def add(self, partial: Number, a: Number, b: Number) -> Number:
        return _x86("dpbusd", partial, 32, partial.value, *self.by_sign(a, b))


class Nibbles(Dot):
    """Sums of 16 bits, which eight steps cannot overflow: 8 * 2 * 15 * 128 is below 2**15."""

    def start(self, total: Number) -> Number:
        return total.like(0)

    def add(self, partial: Number, a: Number, b: Number) -> Number:
        pairs = _lanes_of(_x86("maddubs", partial, 16, *self.by_sign(a, b)), 16)
        return _as_words(
            partial, partial.scope.emit.op("arith.addi", _lanes_of(partial, 16), pairs)
        )

    def finish(self, total: Number, partial: Number) -> Number:
        ones = _lanes_of(total.like(0x00010001), 16)
        return total + _x86("madd", total, 32, _lanes_of(partial, 16), ones)


class Halves(Dot):
    """Even and odd bytes apart, in 16 bits each. Two pairs of whole bytes would saturate there."""

    def add(self, partial: Number, a: Number, b: Number) -> Number:
        for odd in (False, True):
            halves = _half(a, odd, self.a_is_signed), _half(b, odd, not self.a_is_signed)
            partial = partial + _x86("madd", partial, 32, *halves)
        return partial


def for_bytes(machine: Machine, bits: int, a: DType) -> Dot:
    if "x86" not in machine.triple:
        return (Sdot if "dotprod" in machine.features else Dot)(True)
    has_vnni = not machine.features.isdisjoint({"avxvnni", "avx512vnni"})
    return (Vnni if has_vnni else Nibbles if bits == 4 else Halves)(a.kind == "i")


def _half(x: Number, odd: bool, is_signed: bool) -> Value:
    emit, eight = x.scope.emit, _lanes_of(x.like(0x00080008), 16)
    if not (odd or is_signed):
        return _lanes_of(x & 0x00FF00FF, 16)
    high = _lanes_of(x, 16) if odd else emit.op("arith.shli", _lanes_of(x, 16), eight)
    return emit.op("arith.shrsi" if is_signed else "arith.shrui", high, eight)


def _lanes_of(x: Number, bits: int) -> Value:
    assert x.scope.lanes
    return x.scope.emit.convert(
        "vector.bitcast", x.value, f"vector<{x.scope.lanes * 32 // bits}xi{bits}>"
    )


def _as_words(like: Number, value: Value) -> Number:
    return Number(
        like.scope, like.scope.emit.convert("vector.bitcast", value, like.value.type), INT32
    )


def _x86(name: str, like: Number, bits: int, *operands: Value) -> Number:
    return _call(f"x86.{_X86_NAMES[name][like.scope.lanes or 0]}", like, bits, *operands)


def _call(name: str, like: Number, bits: int, *operands: Value) -> Number:
    """An intrinsic whose result has lanes of that many bits."""
    type = f"vector<{(like.scope.lanes or 0) * 32 // bits}xi{bits}>"
    text = f'llvm.call_intrinsic "llvm.{name}"({names(operands)}) : ({types(operands)}) -> {type}'
    return _as_words(like, like.scope.emit.value(text, type))
