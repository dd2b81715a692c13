// Preloaded, it makes each writev wait DELAY_MICROSECONDS, and touches nothing else.
//
// strace can delay a call too, but it stops a new thread at every call, which slows the reads.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t writev(int fd, const struct iovec *pieces, int count) {
    usleep(DELAY_MICROSECONDS);
    return syscall(SYS_writev, fd, pieces, count);
}
