"""pillow_pool.py WORKERS ROOT LIST OUT SIDE: a WebDataset of JPEGs with that shorter side.

`draft` decodes a large photo at a smaller scale, and bilinear antialiases the rest.
"""

import io
import multiprocessing
import os
import random
import sys
import tarfile

from PIL import Image


def shrink(task: tuple[str, int]) -> bytes:
    path, side = task
    with Image.open(path) as image:
        scale = side / min(image.size)
        size = round(image.width * scale), round(image.height * scale)
        image.draft("RGB", size)
        small = (image if image.mode == "RGB" else image.convert("RGB")).resize(
            size, Image.Resampling.BILINEAR
        )
    small.save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


def main(workers: str, root: str, list_file: str, out: str, side: str) -> None:
    with open(list_file) as file:
        lines = [line.split() for line in file]
    random.shuffle(lines)
    tasks = [(root + name, int(side)) for name, _ in lines]
    with (
        multiprocessing.Pool(int(workers)) as pool,
        tarfile.open(out, "w", format=tarfile.USTAR_FORMAT) as shard,
    ):
        files = pool.imap(shrink, tasks, chunksize=min(16, 1 + len(tasks) // 100))
        for number, data in enumerate(files):
            for ending, content in ("jpg", data), ("cls", lines[number][1].encode()):
                member = tarfile.TarInfo(f"{number:08d}.{ending}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    os.sync()


if __name__ == "__main__":
    main(*sys.argv[1:])
