"""Image files under a root folder. It tells a file that is missing from storage that is away."""

import errno
import os
import stat
import time

from convert import text
from convert.errors import BadImageError, ConvertError

MAX_FILE_BYTES = 2_000_000_000  # A Datum holds less than 2 GiB.
_FAULTS_OF_THE_FILE = {
    errno.ENOENT: "the file is missing",
    errno.ENOTDIR: "the file is missing",
    errno.ENAMETOOLONG: "the name is too long for the file system",
    errno.ELOOP: "it is a loop of links",
    errno.EACCES: "permission denied",
    errno.EPERM: "permission denied",
    errno.ENXIO: "it is a socket or a device, not a file",
}


class Files:
    def __init__(self, root: str, retry_seconds: float) -> None:
        # Caffe glues root and name together, so a root may also be "" or the start of a name.
        slash = os.path.isdir(root) and not root.endswith("/")
        self._prefix = os.fsencode(root + "/" if slash else root)
        self._retry_seconds = retry_seconds
        self._witnesses: dict[int, bytes] = {}
        """A file known to exist on each device. While it still does, the device is there."""

    def path(self, name: bytes) -> bytes:
        return self._prefix + name

    def exists(self, name: bytes) -> bool:
        path = self.path(name)
        try:
            status = os.stat(path)
        except OSError as error:
            return error.errno not in _FAULTS_OF_THE_FILE  # Reading it will retry.
        if stat.S_ISREG(status.st_mode):
            self._witnesses[status.st_dev] = path
        return stat.S_ISREG(status.st_mode)

    def read(self, name: bytes) -> bytes:
        path = self.path(name)
        give_up, pause, confirming = None, 0.05, False
        while True:
            try:
                return self._read_once(path)
            except OSError as error:
                reason = _FAULTS_OF_THE_FILE.get(error.errno or 0)
                lost = reason and self._lost_witness()
                if reason and not lost:
                    if confirming:
                        raise BadImageError(reason) from None
                    confirming = True  # The storage may have come back since the failure.
                    continue
                confirming = False
                give_up = give_up or time.monotonic() + self._retry_seconds
                if time.monotonic() >= give_up:
                    raise self._outage(path, error, lost or None) from None
                time.sleep(pause)
                pause = min(2 * pause, 1)

    def _read_once(self, path: bytes) -> bytes:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe would block.
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
                raise BadImageError(f"it is {kind}, not a file")
            check_file_size(status.st_size)
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (
                more := os.read(descriptor, status.st_size - len(data))
            ):
                data += more
        finally:
            os.close(descriptor)
        self._witnesses[status.st_dev] = path
        return data

    def _lost_witness(self) -> bytes | None:
        for witness in list(self._witnesses.values()):
            try:
                os.stat(witness)
            except OSError:
                return witness
        return None

    def _outage(self, path: bytes, error: OSError, lost: bytes | None) -> ConvertError:
        failure = f"reading {text.show(path)} failed for {self._retry_seconds:g} s"
        if lost:
            return ConvertError(
                f"the source has gone away: {failure}, and {text.show(lost)}, which was there "
                "before, is gone too. Is its volume still mounted?"
            )
        return ConvertError(
            f"{failure}: {error.strerror}. Check the storage. If this file alone is damaged, "
            "move it away, and it will be skipped."
        )


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImageError(
            f"the file has {text.size(size)}, past the limit of {text.size(MAX_FILE_BYTES)}"
        )
