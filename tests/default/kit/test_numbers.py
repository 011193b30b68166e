"""Arithmetic against exact fractions and IEEE 754, and comparisons that accept only what a healthy device computes."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from hva.kit.numbers import NUMBERS, expect_close, expect_exact, reduce_rows, rounding_bound
from hva.kit.outcomes import Mismatch

# The bits of the fraction, and the least and greatest exponent.
FORMATS = {"fp16": (10, -14, 15), "bf16": (7, -126, 127), "fp32": (23, -126, 127), "fp64": (52, -1022, 1023)}


def rounded(exact, name):
    fraction, least, greatest = FORMATS[name]
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    last_place = Fraction(2) ** (max(exponent, least) - fraction)
    nearest = round(exact / last_place) * last_place
    if abs(nearest) >= 2 ** (greatest + 1):
        return math.inf if nearest > 0 else -math.inf
    return float(nearest)


def fold(name, operation, *values):
    number = NUMBERS[name]
    rows = number.encode(np.array(values, np.float64 if number.fraction else number.native)).reshape(-1, 1)
    return number.decode(reduce_rows(number, operation, rows))[0].item()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("operation", "exactly"), [("sum", operator.add), ("product", operator.mul)])
def test_a_step_is_the_exact_result_rounded_once_to_even(name, operation, exactly):
    number, generator = NUMBERS[name], np.random.default_rng(1)
    anything = generator.integers(0, 1 << 8 * number.width, (2, 200), dtype=number.bits)
    edges = np.stack([grid.ravel() for grid in np.meshgrid(number.edges(), number.edges())])
    pairs = np.hstack([anything, edges, number.ordinary(generator, (2, 200))])
    pairs = pairs[:, np.isfinite(number.decode(pairs)).all(axis=0)]
    expected = [rounded(exactly(Fraction(a), Fraction(b)), name) for a, b in number.decode(pairs).T.tolist()]
    assert number.decode(reduce_rows(number, operation, pairs)).tolist() == expected


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_infinities_and_nan_follow_the_standard(name):
    cases = [("sum", -0.0, -0.0), ("sum", 0.0, -0.0), ("product", -0.0, 1), ("sum", math.inf, -math.inf)]
    cases += [("product", 0, math.inf), ("min", math.nan, 2), ("max", -2, math.nan), ("max", math.nan, math.nan)]
    assert [repr(fold(name, *case)) for case in cases] == ["-0.0", "0.0", "-0.0", "nan", "nan", "2.0", "-2.0", "nan"]


@pytest.mark.parametrize("name", FORMATS)
def test_the_edges_hold_each_kind_of_value_with_both_signs(name):
    fraction, least, greatest = FORMATS[name]
    values = NUMBERS[name].decode(NUMBERS[name].edges()).tolist()
    kinds = [0.0, 2.0 ** (least - fraction), 2.0**least, 1.0, (2 - 2.0**-fraction) * 2.0**greatest, math.inf, math.nan]
    assert {repr(sign * value) for value in kinds for sign in (1, -1)} <= set(map(repr, values))


def test_each_step_is_rounded_before_the_next():
    assert (fold("fp16", "sum", 2048, 1, 1), fold("fp16", "sum", 1, 1, 2048)) == (2048, 2050)


def test_integers_wrap_and_keep_their_order():
    assert fold("int32", "sum", 2**31 - 1, 1) == -(2**31)
    assert fold("uint64", "product", 2**63 + 1, 2) == 2
    assert (fold("int64", "min", -1, 1), fold("uint32", "max", 2**32 - 1, 1)) == (-1, 2**32 - 1)


FP32 = NUMBERS["fp32"]
SEEDS = range(5)


def dot_products(seed, length=61):
    """200 sums of products as fp32 adds them up in some order, their reference, and their bounds."""
    generator = np.random.default_rng(seed)
    left, right = FP32.decode(FP32.ordinary(generator, (2, 200, length)))
    terms = generator.permuted((left * right).astype(np.float32), axis=1)
    seen = np.cumsum(terms, axis=1, dtype=np.float32)[:, -1].astype(np.float64)
    return seen, (left * right).sum(axis=1), rounding_bound(FP32, length, np.abs(left * right).sum(axis=1))


@pytest.mark.parametrize("length", [1, 2, 61, 1000])
@pytest.mark.parametrize("seed", SEEDS)
def test_rounding_in_any_order_is_within_the_bound(seed, length):
    errors = expect_close(*dot_products(seed, length), "sums")
    assert errors.absolute > 0
    assert (errors.cosine, errors.norm_ratio) == pytest.approx((1, 1), abs=1e-6)


@pytest.mark.parametrize("scale", [0, 0.5, 0.9999, 1.0001, 2, -1])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_uniformly_scaled_output_is_caught(seed, scale):
    seen, expected, bound = dot_products(seed)
    with pytest.raises(Mismatch, match="off by more than rounding"):
        expect_close(seen * scale, expected, bound, "sums")


def test_a_failure_gives_all_four_figures():
    expected = np.array([3.0, 4.0])
    with pytest.raises(Mismatch) as failure:
        expect_close(2 * expected, expected, np.zeros(2), "sums")
    assert "max absolute error 4, max relative error 1, cosine 1.000000000, norm ratio 2.0000" in str(failure.value)


@pytest.mark.parametrize("stray", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("position", [0, 77, 199])
def test_a_single_value_that_is_not_finite_is_caught_first(position, stray):
    seen, expected, bound = dot_products(0)
    seen[position] = stray
    with pytest.raises(Mismatch, match=f"1 of 200 elements not finite; element {position} is {stray}"):
        expect_close(seen, expected, bound, "sums")


def test_one_small_element_does_not_hide_among_large_ones():
    expected = np.array([1e9, 1e-3])
    with pytest.raises(Mismatch, match="element 1 is"):
        expect_close(expected * [1, 1.001], expected, rounding_bound(FP32, 61, expected), "sums")


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: expect_close(np.ones(0), np.ones(0), np.ones(0), ""),
        lambda: expect_close(np.ones(1), np.ones(2), np.ones(2), ""),
        lambda: expect_close(np.ones(1), np.array([np.nan]), np.ones(1), ""),
        lambda: expect_close(np.ones(1), np.ones(1), np.array([np.inf]), ""),
        lambda: expect_exact(FP32, np.ones(0, "u4"), np.ones(0, "u4"), ""),
        lambda: rounding_bound(NUMBERS["bf16"], 128, np.ones(1)),
    ],
)
def test_a_comparison_that_could_not_fail_is_refused(misuse):
    with pytest.raises(ValueError, match=r"compared|finite|too few digits"):
        misuse()


@pytest.mark.parametrize("number", NUMBERS.values(), ids=NUMBERS)
def test_the_exact_oracle_sees_any_one_bit(number):
    expected = number.ordinary(np.random.default_rng(2), (64,))
    expect_exact(number, expected.copy(), expected, "row")
    for bit in range(8 * number.width):
        seen = expected.copy()
        seen[bit] ^= number.bits.type(1 << bit)
        with pytest.raises(Mismatch, match=f"1 of 64 elements wrong; element {bit} is"):
            expect_exact(number, seen, expected, "row")


@pytest.mark.parametrize(
    ("seen", "expected", "any_zero", "right"),
    [
        (0xFFFFFFFF, 0x7FC00000, False, True),
        (0x7FC00000, 0x3F800000, False, False),
        (0x7F800000, 0x7FC00000, False, False),
        (0x80000000, 0, False, False),
        (0x80000000, 0, True, True),
        (0, 1, True, False),
    ],
    ids=["another NaN", "NaN for 1", "infinity for NaN", "wrong zero", "either zero", "flushed denormal"],
)
def test_only_a_nans_payload_and_an_unordered_zeros_sign_are_free(seen, expected, any_zero, right):
    arguments = FP32, np.array([seen], "u4"), np.array([expected], "u4"), "row", np.array([any_zero])
    if right:
        expect_exact(*arguments)
    else:
        with pytest.raises(Mismatch, match=f"{seen:#010x}.*expected.*{expected:#010x}"):
            expect_exact(*arguments)
