/* Lets one kernel source compile under hiprtc, NVRTC, OpenCL C and plain C. docs/dev/simulator.md lists the words. */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef int i32;
typedef long i64;

#if defined(__OPENCL_VERSION__) || defined(__OPENCL_C_VERSION__)
#define KERNEL __kernel void
#define FUNCTION static inline
#define GLOBAL __global
#define WITH_SHARED , __local u32 *dynamic_shared
#define SHARED(type, name, count) __local type name[count]
#define THREAD ((u32)get_local_id(0))
#define THREADS ((u32)get_local_size(0))
#define BLOCK ((u32)get_group_id(0))
#define BLOCKS ((u32)get_num_groups(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define FENCE() mem_fence(CLK_GLOBAL_MEM_FENCE)
#define ATOMIC_ADD(word, value) atomic_add(word, value)
#define PAUSE()

#elif defined(__HIPCC_RTC__) || defined(__HIP__) || defined(__CUDACC__)
#define KERNEL extern "C" __global__ void
#define FUNCTION static __device__ inline
#define GLOBAL
#define WITH_SHARED
extern __shared__ u32 dynamic_shared[];
#define SHARED(type, name, count) __shared__ type name[count]
#define MODULE_GLOBAL(type, name, count) extern "C" { __device__ type name[count]; }
#define THREAD ((u32)threadIdx.x)
#define THREADS ((u32)blockDim.x)
#define BLOCK ((u32)blockIdx.x)
#define BLOCKS ((u32)gridDim.x)
#define BARRIER() __syncthreads()
#define FENCE() __threadfence_system()
#define ATOMIC_ADD(word, value) atomicAdd_system(word, value)
#define PAUSE()

#else
#include "../sim/device.h"
#endif

#define WAITING_KERNEL KERNEL
#define INDEX ((u64)BLOCK * THREADS + THREAD)
#define FOR_EACH(i, count) for (u64 i = INDEX; i < (count); i += (u64)BLOCKS * THREADS)
