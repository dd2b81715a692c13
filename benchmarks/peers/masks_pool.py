"""masks_pool.py WORKERS ROOT LIST OUT MASKS SIDE: a WebDataset of padded squares with masks."""

import io
import multiprocessing
import os
import random
import sys
import tarfile

import cv2


def fitted(task: tuple[str, str, int]) -> list[bytes]:
    *paths, side = task
    image, mask = cv2.imread(paths[0]), cv2.imread(paths[1], cv2.IMREAD_UNCHANGED)
    assert image is not None
    assert mask is not None
    scale = side / max(image.shape[:2])
    width, height = round(image.shape[1] * scale), round(image.shape[0] * scale)
    top, left = (side - height) // 2, (side - width) // 2
    edges, files = (top, side - height - top, left, side - width - left), []
    for ending, pixels, how, pad in [
        (".jpg", image, cv2.INTER_AREA, 0),
        (".png", mask, cv2.INTER_NEAREST_EXACT, 255),
    ]:
        small = cv2.resize(pixels, (width, height), interpolation=how)
        square = cv2.copyMakeBorder(small, *edges, cv2.BORDER_CONSTANT, value=pad)
        files.append(cv2.imencode(ending, square)[1].tobytes())
    return files


def main(workers: str, root: str, list_file: str, out: str, masks: str, side: str) -> None:
    with open(list_file) as file:
        lines = [line.split() for line in file]
    random.shuffle(lines)
    tasks = [(root + name, f"{masks}/{name[:-4]}.png", int(side)) for name, _ in lines]
    with (
        multiprocessing.Pool(int(workers), cv2.setNumThreads, (1,)) as pool,
        tarfile.open(out, "w", format=tarfile.USTAR_FORMAT) as shard,
    ):
        for number, files in enumerate(pool.imap(fitted, tasks, chunksize=16)):
            contents = *files, lines[number][1].encode()
            for ending, content in zip(("jpg", "mask.png", "cls"), contents, strict=True):
                member = tarfile.TarInfo(f"{number:08d}.{ending}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    os.sync()


if __name__ == "__main__":
    main(*sys.argv[1:])
