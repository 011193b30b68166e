/* Two kernels of one stream, of which the second may start before the first has ended. Only NVIDIA has that, from sm_90. */

#include "prelude.h"

#if defined(__CUDACC__) && !defined(__HIP__)
#define LET_THE_NEXT_START() asm volatile("griddepcontrol.launch_dependents;" ::: "memory")
#define AWAIT_THE_ONE_AHEAD() asm volatile("griddepcontrol.wait;" ::: "memory")
#else
#define LET_THE_NEXT_START()
#define AWAIT_THE_ONE_AHEAD()
#endif

enum { NEXT_HAS_STARTED, OVERLAPPED };
enum { HEAD_START = 256 };

/* One block. It writes as late as it can: it looks `polls` times for the next kernel, and then gives that a head start.
 * Both words of `state` start at 0. */
KERNEL write_after_release(GLOBAL u32 *out, u64 count, u32 first, GLOBAL u32 *state, u64 polls) {
    LET_THE_NEXT_START();
    if (THREAD == 0) {
        while (polls && !ATOMIC_ADD(&state[NEXT_HAS_STARTED], 0u)) polls--;
        for (u32 looks = 0; looks < HEAD_START && ATOMIC_ADD(&state[NEXT_HAS_STARTED], 0u);) looks++;
        state[OVERLAPPED] = polls != 0;
    }
    BARRIER();
    FOR_EACH(i, count) out[i] = first + (u32)i;
}

KERNEL copy_after_wait(GLOBAL u32 *out, GLOBAL volatile u32 *in, u64 count, GLOBAL u32 *state) {
    if (INDEX == 0) ATOMIC_ADD(&state[NEXT_HAS_STARTED], 1u);
    AWAIT_THE_ONE_AHEAD();
    FOR_EACH(i, count) out[i] = in[i];
}
