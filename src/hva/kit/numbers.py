"""The number types that collectives reduce, their arithmetic as IEEE 754 defines it, and how results are compared.

Arrays hold a type's bits, as unsigned integers. This module imports numpy, so import it where it is used.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hva.kit.outcomes import Mismatch

Array = NDArray[Any]


@dataclass(frozen=True)
class Number:
    name: str
    # Bytes.
    width: int
    # numpy's type for the values. bf16 has none: it is the upper half of this one.
    native: str
    # The bits of a float's fraction; 0 for an integer.
    fraction: int = 0

    @property
    def bits(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.width}")

    @property
    def bias(self) -> int:
        return (1 << 8 * self.width - self.fraction - 2) - 1

    def decode(self, bits: Array) -> Array:
        """Returns the values of the bits; floats as float64."""
        if self.name == "bf16":
            bits = bits.astype(np.uint32) << 16
        with np.errstate(invalid="ignore"):
            return bits.view(self.native).astype(np.float64 if self.fraction else self.native)

    def encode(self, values: Array) -> Array:
        """Returns the bits of the nearest values that the type has, with ties to even."""
        with np.errstate(all="ignore"):
            if self.name != "bf16":
                return values.astype(self.native).view(self.bits)
            last_place = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, 1 - self.bias) - self.fraction)
            rounded: Array = (np.rint(values / last_place) * last_place).astype(np.float32)
            return (rounded.view(np.uint32) >> 16).astype(self.bits)

    def is_denormal(self, bits: Array) -> Array:
        size = np.abs(self.decode(bits))
        denormal: Array = (size > 0) & (size < 2.0 ** (1 - self.bias))
        return denormal

    def ordinary(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """Draws any integers, or floats of either sign from 1/8 to 8, of which four multiply within fp16's range."""
        if not self.fraction:
            return generator.integers(0, 1 << 8 * self.width, shape, dtype=self.bits)
        return self.encode(generator.choice([-1.0, 1.0], shape) * np.exp2(generator.uniform(-3, 3, shape)))

    def edges(self) -> Array:
        """Returns the values at which arithmetic carries, overflows, underflows or ties. Their NaNs are quiet."""
        sign, half = 1 << 8 * self.width - 1, 1 << 4 * self.width
        if not self.fraction:
            return np.array([0, 1, 2, half - 1, half, sign - 1, sign, sign + 1, 2 * sign - 2, 2 * sign - 1], self.bits)
        normal = 1 << self.fraction
        one, infinity = self.bias * normal, (2 * self.bias + 1) * normal
        half_of_last_place = one - (self.fraction + 1) * normal
        small = [0, 1, 3, normal - 1, normal, half_of_last_place]
        large = [one - normal, one, one + 1, infinity - 1, infinity, infinity + normal // 2]
        return np.array([each | signed for each in small + large for signed in (0, sign)], self.bits)

    def show(self, bits: int) -> str:
        return f"{self.decode(np.array([bits], self.bits))[0].item()!r} ({bits:#0{2 + 2 * self.width}x})"


# In the order of kernels/numerics.c.
NUMBERS = {
    number.name: number
    for number in (
        Number("int32", 4, "i4"),
        Number("uint32", 4, "u4"),
        Number("int64", 8, "i8"),
        Number("uint64", 8, "u8"),
        Number("fp16", 2, "f2", 10),
        Number("bf16", 2, "f4", 7),
        Number("fp32", 4, "f4", 23),
        Number("fp64", 8, "f8", 52),
    )
}
# In that order too. Of a number and a NaN, the least and the greatest is the number.
OPERATIONS: dict[str, np.ufunc] = {"sum": np.add, "product": np.multiply, "min": np.fmin, "max": np.fmax}


def reduce_rows(number: Number, operation: str, rows: Array) -> Array:
    """Folds the rows in order, rounding at each step.

    float64 has more than twice the digits of the narrower floats, so going through it changes no result.
    """
    result: Array = rows[0]
    with np.errstate(all="ignore"):
        for row in rows[1:]:
            result = number.encode(OPERATIONS[operation](number.decode(result), number.decode(row)))
    return result


def expect_exact(number: Number, seen: Array, expected: Array, what: str, any_zero: Array | None = None) -> None:
    """Raises Mismatch unless the bits are equal. Any NaN stands for any other, since IEEE 754 fixes no payload.

    Where `any_zero` is set, a zero may have either sign.
    """
    _require_same_shape(seen, expected)
    wrong = seen != expected
    if number.fraction:
        values, wanted = number.decode(seen), number.decode(expected)
        wrong &= ~(np.isnan(values) & np.isnan(wanted))
        if any_zero is not None:
            wrong &= ~(any_zero & (values == 0) & (wanted == 0))
    if wrong.any():
        raise Mismatch(f"{what}: {difference(number, seen, expected, wrong)}")


def difference(number: Number, seen: Array, expected: Array, wrong: Array | None = None) -> str:
    """Counts the elements that differ, or those marked `wrong`, and shows the first."""
    positions = np.flatnonzero(seen != expected if wrong is None else wrong)
    first = int(positions[0])
    return (
        f"{len(positions)} of {seen.size} elements wrong; "
        f"element {first} is {number.show(int(seen[first]))}, expected {number.show(int(expected[first]))}"
    )


@dataclass(frozen=True)
class Errors:
    """The distance of a result from its reference. The cosine is blind to scale, which the norm ratio shows."""

    absolute: float
    relative: float
    cosine: float
    norm_ratio: float

    def __str__(self) -> str:
        return (
            f"max absolute error {self.absolute:.2g}, max relative error {self.relative:.2g}, "
            f"cosine {self.cosine:.9f}, norm ratio {self.norm_ratio:.9f}"
        )


def rounding_bound(number: Number, length: int, magnitude: Array) -> Array:
    """Returns the most that a sum of `length` products can be off, in any order, fused or not, if nothing underflows.

    `magnitude` is the sum of the products' absolute values. Each term is rounded at most `length` times.
    """
    roundoff = length * 2.0 ** -(number.fraction + 1)
    if roundoff >= 0.5:
        raise ValueError(f"{number.name} has too few digits to bound a sum of {length} terms")
    return roundoff / (1 - roundoff) * magnitude


def expect_close(seen: Array, expected: Array, bound: Array, what: str) -> Errors:
    """Raises Mismatch unless every value is finite, and within its own bound of the reference."""
    _require_same_shape(seen, expected)
    if not (np.isfinite(expected).all() and np.isfinite(bound).all()):
        raise ValueError("a reference and its bound must be finite")
    # First, because a NaN is never greater than a bound.
    if len(strays := np.flatnonzero(~np.isfinite(seen))):
        first = strays[0]
        raise Mismatch(f"{what}: {len(strays)} of {seen.size} elements not finite; element {first} is {seen[first]}")
    errors = _errors(seen, expected)
    if len(beyond := np.flatnonzero(np.abs(seen - expected) > bound)):
        first = beyond[0]
        raise Mismatch(
            f"{what}: {len(beyond)} of {seen.size} elements off by more than rounding; element {first} is "
            f"{seen[first]:.9g}, expected {expected[first]:.9g} within {bound[first]:.2g}; {errors}"
        )
    return errors


def _errors(seen: Array, expected: Array) -> Errors:
    distance, nonzero = np.abs(seen - expected), expected != 0
    with np.errstate(all="ignore"):
        norm, expected_norm = np.sqrt(np.sum(seen * seen)), np.sqrt(np.sum(expected * expected))
        return Errors(
            absolute=float(distance.max()),
            relative=float((distance[nonzero] / np.abs(expected[nonzero])).max(initial=0)),
            cosine=float(np.sum(seen * expected) / (norm * expected_norm)),
            norm_ratio=float(norm / expected_norm),
        )


def _require_same_shape(seen: Array, expected: Array) -> None:
    if seen.shape != expected.shape or seen.ndim != 1 or not seen.size:
        raise ValueError(f"a result of shape {seen.shape} can't be compared with a row of shape {expected.shape}")
