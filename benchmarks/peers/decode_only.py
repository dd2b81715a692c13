"""decode_only.py WORKERS ROOT LIST: libjpeg-turbo decodes every file, and nothing is kept."""

import contextlib
import multiprocessing
import sys

import simplejpeg


def decode(path: str) -> None:
    with open(path, "rb") as file, contextlib.suppress(ValueError):
        simplejpeg.decode_jpeg(file.read(), "BGR")


def main(workers: str, root: str, list_file: str) -> None:
    with open(list_file) as file:
        paths = [root + line.rsplit(" ", 1)[0] for line in file]
    with multiprocessing.Pool(int(workers)) as pool:
        pool.map(decode, paths, chunksize=32)


if __name__ == "__main__":
    main(*sys.argv[1:])
