// Preloaded, it holds each writev to BYTES_PER_SECOND, and touches nothing else.
//
// strace can delay a call too, but it stops a new thread at every call, which slows the reads.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

ssize_t writev(int fd, const struct iovec *pieces, int count) {
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &end);
    ssize_t written = syscall(SYS_writev, fd, pieces, count);
    if (written < 0) return written;
    long nanoseconds = end.tv_nsec + written * 1e9 / BYTES_PER_SECOND;
    end = (struct timespec){end.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, 0);
    return written;
}
