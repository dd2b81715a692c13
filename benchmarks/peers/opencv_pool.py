"""opencv_pool.py WORKERS ROOT LIST OUT [SIDE [REDUCTION]]

Raw records in an LMDB, as a good engineer would write them in an afternoon.
"""

import multiprocessing
import random
import sys

import cv2
import lmdb


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def record(task: tuple[str, int, int, int]) -> bytes | None:
    """A Datum."""
    path, label, side, flags = task
    if (image := cv2.imread(path, flags)) is None:
        return None
    planes = cv2.resize(image, (side, side)).transpose(2, 0, 1).tobytes()
    head = b"\x08\x03\x10%b\x18%b\x22%b" % (varint(side), varint(side), varint(len(planes)))
    return b"".join((head, planes, b"\x28", varint(label), b"\x38\0"))


def main(
    workers: str, root: str, list_file: str, out: str, side: str = "256", reduction: str = "1"
) -> None:
    with open(list_file) as file:
        lines = [line.rsplit(" ", 1) for line in file]
    random.shuffle(lines)
    flags = getattr(cv2, f"IMREAD_REDUCED_COLOR_{reduction}", cv2.IMREAD_COLOR)
    tasks = [(root + name, int(label), int(side), flags) for name, label in lines]
    with (
        multiprocessing.Pool(int(workers), cv2.setNumThreads, (1,)) as pool,
        lmdb.open(out, map_size=1 << 40) as store,
    ):
        transaction = store.begin(write=True)
        values = pool.imap(record, tasks, chunksize=min(16, 1 + len(tasks) // 100))
        for number, value in enumerate(values):
            if value:
                transaction.put(f"{number:08d}_{lines[number][0]}".encode(), value, append=True)
            if number % 1000 == 999:
                transaction.commit()
                transaction = store.begin(write=True)
        transaction.commit()


if __name__ == "__main__":
    main(*sys.argv[1:])
