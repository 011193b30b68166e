/* Which compute unit runs the calling thread. kit/gpu/fixture.py turns the number into a name. */

#define UNKNOWN_UNIT 0xFFFFFFFFu

FUNCTION u32 compute_unit(void) {
#if defined(__OPENCL_VERSION__) || defined(__OPENCL_C_VERSION__)
    return UNKNOWN_UNIT;
#elif defined(__gfx942__) || defined(__gfx950__)
    /* Bits 0 to 3 of XCC_ID, above bits 8 to 14 of HW_ID: engine, array and unit. */
    return __builtin_amdgcn_s_getreg(3 << 11 | 20) << 8 | __builtin_amdgcn_s_getreg(6 << 11 | 8 << 6 | 4);
#elif defined(__gfx908__) || defined(__gfx90a__)
    return __builtin_amdgcn_s_getreg(7 << 11 | 8 << 6 | 4);
#elif defined(__HIPCC_RTC__) || defined(__HIP__)
    return UNKNOWN_UNIT;
#elif defined(__CUDACC__)
    u32 unit;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(unit));
    return unit;
#else
    /* The simulator's GPUs have four, and deal blocks to them in turn. */
    return BLOCK % 4;
#endif
}
