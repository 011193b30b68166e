"""The problems that the numerics checks set, with numpy's answers.

This module imports numpy, so import it where it is used.
"""

import math
from collections.abc import Iterator

import numpy as np

from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.replicas import Judge, Problem
from hva.kit.numbers import (
    NUMBERS,
    OPERATIONS,
    Array,
    Errors,
    Number,
    expect_close,
    expect_exact,
    reduce_rows,
    rounding_bound,
)
from hva.model.units import KiB

_RANKS = 4
_FP32 = NUMBERS["fp32"]


def reductions(gpu: Gpu, name: str) -> Iterator[Problem]:
    """Each operation over ordinary values, in rows of an odd length, and over every pair of edge values."""
    number = NUMBERS[name]
    ordinary = number.ordinary(_generator(gpu), (_RANKS, gpu.size(64 * KiB) // 64 + 7))
    pairs = np.stack([grid.ravel() for grid in np.meshgrid(number.edges(), number.edges())])
    # bf16 is computed in fp32, and has the same denormals.
    flushes = name in ("bf16", "fp32") and not gpu.limits.fp32_denormals
    if flushes:
        gpu.trial.note("without denormals, which the device may flush")
    for operation in OPERATIONS:
        yield reduction(number, operation, ordinary, f"{_RANKS} rows")
        edges = _without_denormals(number, operation, pairs) if flushes else pairs
        yield reduction(number, operation, edges, "edge values")


def reduction(number: Number, operation: str, rows: Array, of: str) -> Problem:
    expected = reduce_rows(number, operation, rows)
    # Neither C nor OpenCL says which of +0 and -0 is the lesser.
    values = number.decode(rows)
    zeros, negative = values == 0, np.signbit(values)
    any_zero = (zeros & negative).any(axis=0) & (zeros & ~negative).any(axis=0) & (operation in ("min", "max"))

    def judge(seen: Array, what: str) -> None:
        expect_exact(number, seen, expected, what, any_zero)

    arguments = (list(NUMBERS).index(number.name), list(OPERATIONS).index(operation), *rows.shape)
    return Problem(f"{number.name} {operation} of {of}", "reduce_rows", rows, arguments, number, len(expected), judge)


def _without_denormals(number: Number, operation: str, pairs: Array) -> Array:
    """Leaves out a result of the least normal size too: it may have been rounded up from a denormal."""
    result = reduce_rows(number, operation, pairs)
    tiny = number.is_denormal(result) | (np.abs(number.decode(result)) == 2.0 ** (1 - number.bias))
    return pairs[:, ~(number.is_denormal(pairs).any(axis=0) | tiny)]


def exact_product(gpu: Gpu) -> Problem:
    """Whole numbers, so small that no partial sum leaves fp32's 24 bits. Nothing is rounded."""
    left, right = (_generator(gpu, side).integers(-512, 513, shape) for side, shape in enumerate(_shapes(gpu)))
    expected = _FP32.encode((left @ right).ravel())
    return _product(left, right, 1, lambda seen, what: expect_exact(_FP32, seen, expected, what))


def rounded_product(gpu: Gpu, rounds: int = 1) -> Problem:
    """Numbers that use all their digits. `rounds` makes the kernel last longer."""
    left, right = (
        _FP32.decode(_FP32.ordinary(_generator(gpu, side), shape)).astype(np.longdouble)
        for side, shape in enumerate(_shapes(gpu))
    )
    expected = rounds * (left @ right).ravel()
    bound = rounding_bound(_FP32, rounds * len(right), rounds * (np.abs(left) @ np.abs(right)).ravel())

    def judge(seen: Array, what: str) -> Errors:
        return expect_close(_FP32.decode(seen), expected, bound, what)

    return _product(left, right, rounds, judge)


def _shapes(gpu: Gpu) -> list[tuple[int, int]]:
    """Up to 29 x 61 by 61 x 31: no side is a multiple of a warp, and each matrix fits the kernel's shared memory."""
    side = math.isqrt(gpu.size(64 * KiB) // 64)
    return [(side - 3, 2 * side - 3), (2 * side - 3, side - 1)]


def _product(left: Array, right: Array, rounds: int, judge: Judge) -> Problem:
    (rows, depth), columns = left.shape, right.shape[1]
    inputs = _FP32.encode(np.concatenate([left.ravel(), right.ravel()]))
    what = f"fp32 product of {rows} x {depth} and {depth} x {columns}"
    return Problem(what, "multiply_matrices", inputs, (rows, depth, columns, rounds), _FP32, rows * columns, judge)


def _generator(gpu: Gpu, purpose: int = 0) -> np.random.Generator:
    return np.random.default_rng(gpu.trial.random(f"numbers/{purpose}").getrandbits(64))
