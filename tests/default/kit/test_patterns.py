import ctypes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hva.kit import patterns
from hva.kit.outcomes import Mismatch
from hva.kit.patterns import POISON, ZEROS, Pattern, render, reseed

SIZES = st.integers(1, 40) | st.sampled_from([4095, 4096, 4097, 8192 + 17])
PATTERNS = st.builds(Pattern, st.integers(0, 1000), st.integers(0, 20) | st.integers(0, 1 << 39))
PAGE = 4096


@pytest.fixture(autouse=True, scope="module")
def seeded():
    reseed(1, "test")


def expect(content, data):
    buffer = ctypes.create_string_buffer(bytes(data), len(data))
    patterns.expect(content, ctypes.addressof(buffer), len(data), "target")


def in_python(pattern, size):
    """The definition in native.c's comment, written out again."""
    first = pattern.start // 8
    products = ((pattern.key + index) * 0x9E3779B97F4A7C15 % 2**64 for index in range(first, first + size // 8 + 2))
    words = b"".join((x ^ x >> 32).to_bytes(8, "little") for x in products)
    return words.replace(b"\xa5", b"\x5a")[pattern.start % 8 :][:size]


@given(PATTERNS, SIZES)
def test_a_pattern_is_a_function_of_its_offset_and_holds_no_poison(pattern, size):
    data = render(pattern, size)
    assert data == in_python(pattern, size)
    assert POISON.byte not in data
    expect(pattern, data)


@given(PATTERNS | st.just(ZEROS), SIZES, st.integers(0, 1 << 20), st.integers(0, 7))
def test_any_flipped_bit_is_found_and_placed(content, size, where, bit):
    data = bytearray(render(content, size))
    data[where % size] ^= 1 << bit
    with pytest.raises(Mismatch, match=f"1 of {size} bytes wrong at offset {where % size} "):
        expect(content, data)


def test_no_word_repeats_within_or_between_patterns():
    words = memoryview(b"".join(render(Pattern(tag), 1 << 20) for tag in range(3))).cast("Q")
    assert len(set(words)) == len(words)


def rendered_under(seed, check_id):
    reseed(seed, check_id)
    data = render(Pattern(1), 3 * PAGE)
    reseed(1, "test")
    return data


def test_the_seed_and_the_check_decide_the_bytes():
    assert len({rendered_under(*key) for key in [(1, "a"), (1, "a"), (2, "a"), (1, "b")]}) == 3


@pytest.mark.parametrize(
    ("damage", "looks_like"),
    [
        (lambda good: render(POISON, len(good)), "12288 of 12288 bytes wrong .*never written"),
        (lambda good: good[:-1] + render(POISON, 1), "at offset 12287 .*a short write"),
        (
            lambda good: good[:PAGE] + good[2 * PAGE :] + good[PAGE : 2 * PAGE],
            "misplaced data, which belongs at offset 8192",
        ),
        (lambda good: good[3:] + b"abc", "misplaced data, which belongs at offset 3"),
        (lambda good: render(Pattern(7), len(good)), "stale data, from this check's pattern 7"),
        (lambda good: rendered_under(2, "test"), "stale data, from another check or run"),
        (lambda good: good[:PAGE] + bytes(2 * PAGE), "zeros"),
        (lambda good: good[::-1], "garbage"),
    ],
)
def test_a_mismatch_says_what_it_looks_like(damage, looks_like):
    with pytest.raises(Mismatch, match=looks_like):
        expect(Pattern(1), damage(render(Pattern(1), 3 * PAGE)))


def test_an_overrun_on_either_side_is_named_even_if_it_carries_a_neighbours_guard():
    guard, neighbours = patterns.next_guard(), patterns.next_guard()
    intact = render(guard, 16)
    patterns.expect_guards(guard, intact, intact, "target")
    with pytest.raises(Mismatch, match="3 B past its end"):
        patterns.expect_guards(guard, intact, render(neighbours, 3) + intact[3:], "target")
    with pytest.raises(Mismatch, match="2 B before its start"):
        patterns.expect_guards(guard, intact[2:] + bytes(2), intact, "target")
