/* A collective library that does nothing, and a GPU whose events keep the host's time. */

#include <stddef.h>
#include <time.h>

long calls;

int ncclAllReduce(const void *source, void *target, size_t count, int type, int op, void *comm, void *stream) {
    calls++;
    return 0;
}

int null_event_record(double *event, void *stream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
    return 0;
}
