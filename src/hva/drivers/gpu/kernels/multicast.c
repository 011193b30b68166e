/* A store and a sum through a multicast address. `team` is the start of the mapping, and `skip` counts words. */

#include "prelude.h"

#if defined(__CUDACC__) && !defined(__HIP__)
/* The shipped PTX is older than these instructions, so each waits in a comment for with_multimem to put it there. */
FUNCTION void store_to_all(u32 *team, u64 index, u32 value) {
    asm volatile("st.global.u32 [%0], %1; // multimem.st.relaxed.sys.global.u32 [%0], %1;"
                 :: "l"(__cvta_generic_to_global(team + index)), "r"(value) : "memory");
}

FUNCTION u32 sum_of_all(u32 *team, u64 index) {
    u32 sum;
    asm volatile("ld.global.u32 %0, [%1]; // multimem.ld_reduce.relaxed.sys.global.add.u32 %0, [%1];"
                 : "=r"(sum) : "l"(__cvta_generic_to_global(team + index)) : "memory");
    return sum;
}
#else
/* Behind a simulated multicast address is a list of where the copies are, which ends with 0. */
#define FOR_EACH_COPY(copy, team) for (GLOBAL u64 *copy = (GLOBAL u64 *)(team); *copy; copy++)

FUNCTION void store_to_all(GLOBAL u32 *team, u64 index, u32 value) {
    FOR_EACH_COPY(copy, team) ((GLOBAL u32 *)*copy)[index] = value;
}

FUNCTION u32 sum_of_all(GLOBAL u32 *team, u64 index) {
    u32 sum = 0;
    FOR_EACH_COPY(copy, team) sum += ((GLOBAL u32 *)*copy)[index];
    return sum;
}
#endif

KERNEL multicast_store(GLOBAL const u32 *in, GLOBAL u32 *team, u64 skip, u64 count) {
    FOR_EACH(i, count) store_to_all(team, skip + i, in[i]);
    FENCE();
}

KERNEL multicast_sum(GLOBAL u32 *out, GLOBAL u32 *team, u64 skip, u64 count) {
    FOR_EACH(i, count) out[i] = sum_of_all(team, skip + i);
}
