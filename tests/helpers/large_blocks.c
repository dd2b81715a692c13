// Preloaded, it refuses direct writes as a disk does whose blocks are larger than the writer's.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t writev(int fd, const struct iovec *pieces, int count) {
    if (fcntl(fd, F_GETFL) & O_DIRECT) return errno = EINVAL, -1;
    return syscall(SYS_writev, fd, pieces, count);
}
