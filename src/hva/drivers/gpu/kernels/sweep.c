/* Verifies and rewrites device memory in 64-bit words, at the memory's own speed. kit/gpu/pattern_kernel.py runs it. */

#include "prelude.h"
#include "compute_unit.h"

/* What the words hold. INVERTED is added to one of the others. */
enum { NOTHING, CONSTANT, ADDRESSES, PATTERN, INVERTED };
/* The counters. */
enum { VISITED, WRONG, OFFERED };
enum { WORDS_PER_THREAD = 64, SAMPLES = 16 };

/* The pattern of drivers/native.c. */
FUNCTION u64 pattern_word(u64 number) {
    const u64 low_bits = 0x7F7F7F7F7F7F7F7Ful;
    u64 word = number * 0x9E3779B97F4A7C15ul;
    word ^= word >> 32;
    u64 zero_if_poison = word ^ 0xA5A5A5A5A5A5A5A5ul;
    u64 top_bit_if_poison = ~(((zero_if_poison & low_bits) + low_bits) | zero_if_poison | low_bits);
    return word ^ (top_bit_if_poison >> 7) * 0xFF;
}

FUNCTION u64 word_at(u32 kind, u64 key, u64 index) {
    u32 plain = kind % INVERTED;
    u64 word = plain == CONSTANT ? key : plain == ADDRESSES ? key + 8 * index : pattern_word(key + index);
    return kind >= INVERTED ? ~word : word;
}

/* Compares each word with the old content, and then stores the new. A block has WORDS_PER_THREAD words for each of
 * its threads, and adds their number to VISITED: that is how the host knows that it ran.
 * Each thread offers its first wrong word as a sample: index, expected, seen, compute unit. */
KERNEL sweep_words(GLOBAL u64 *words, u64 count, GLOBAL u32 *counters, GLOBAL u64 *samples, u32 old_kind, u64 old_key,
                   u32 new_kind, u64 new_key, u32 downwards) {
    u64 span = (u64)THREADS * WORDS_PER_THREAD, start = BLOCK * span;
    u64 end = start + span < count ? start + span : count;
    u32 wrong = 0;
    for (u64 step = start + THREAD; step < end; step += THREADS) {
        u64 index = downwards ? count - 1 - step : step;
        if (old_kind != NOTHING) {
            u64 seen = words[index], expected = word_at(old_kind, old_key, index);
            if (seen != expected && wrong++ == 0) {
                u32 slot = ATOMIC_ADD(counters + OFFERED, 1u);
                if (slot < SAMPLES) {
                    samples[4 * slot] = index;
                    samples[4 * slot + 1] = expected;
                    samples[4 * slot + 2] = seen;
                    samples[4 * slot + 3] = compute_unit();
                }
            }
        }
        if (new_kind != NOTHING) words[index] = word_at(new_kind, new_key, index);
    }
    if (wrong) ATOMIC_ADD(counters + WRONG, wrong);
    if (THREAD == 0) ATOMIC_ADD(counters + VISITED, (u32)(end - start));
}
