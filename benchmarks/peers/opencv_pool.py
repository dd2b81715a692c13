"""opencv_pool.py WORKERS ROOT LIST OUT: what a good engineer would write in an afternoon."""

import multiprocessing
import random
import sys

import cv2
import lmdb

_HEAD = bytes.fromhex("0803 108002 188002 2280800c")  # A Datum of 3x256x256, up to its pixels.


def record(task: tuple[str, int]) -> bytes | None:
    path, label = task
    if (image := cv2.imread(path)) is None:
        return None
    planes = cv2.resize(image, (256, 256)).transpose(2, 0, 1).tobytes()
    varint = [label] if label < 128 else [label & 127 | 128, label >> 7 & 127]
    return b"".join((_HEAD, planes, bytes([0x28, *varint, 0x38, 0])))


def main(workers: str, root: str, list_file: str, out: str) -> None:
    with open(list_file) as file:
        lines = [line.rsplit(" ", 1) for line in file]
    random.shuffle(lines)
    tasks = [(root + name, int(label)) for name, label in lines]
    with (
        multiprocessing.Pool(int(workers), cv2.setNumThreads, (1,)) as pool,
        lmdb.open(out, map_size=1 << 40) as store,
    ):
        transaction = store.begin(write=True)
        for number, value in enumerate(pool.imap(record, tasks, chunksize=16)):
            if value:
                transaction.put(f"{number:08d}_{lines[number][0]}".encode(), value, append=True)
            if number % 1000 == 999:
                transaction.commit()
                transaction = store.begin(write=True)
        transaction.commit()


if __name__ == "__main__":
    main(*sys.argv[1:])
