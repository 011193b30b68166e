/* A library that has NCCL's first calls, and does no collective. */
#include <stdio.h>
#include <stdlib.h>

#ifndef VERSION
#define VERSION 22809
#endif

typedef struct { char internal[128]; } id;

#ifdef CRASH_ON_LOAD
__attribute__((constructor)) static void crash(void) { abort(); }
#endif

#ifdef NEEDS_MORE
void absent_function(void);
void (*needed)(void) = absent_function;
#endif

int ncclGetVersion(int *version) { *version = VERSION; return 0; }
int ncclGetUniqueId(id *unique) { return 0; }
int ncclCommAbort(void *comm) { return 0; }

int ncclCommInitRank(void **comm, int ranks, id unique, int rank) {
    FILE *log = fopen(getenv("NCCL_DEBUG_FILE"), "w");
    for (int line = 0; line < 5000; line++)
        fprintf(log, "node:1:1 [0] init.cc:1 NCCL WARN the same again\n");
    fprintf(log, "node:1:1 [0] init.cc:2 NCCL WARN its last words\n");
    fflush(log);
#ifdef CRASH_ON_RANK
    if (rank == CRASH_ON_RANK)
        abort();
    *comm = comm;
    return 0;
#else
    return 2;
#endif
}
