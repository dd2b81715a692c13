"""bare_dali.py DEVICE THREADS ROOT LIST [SECONDS]: DALI makes the pixels, and nothing is kept.

With SECONDS, it goes round the list for so long once it has started, and prints its rate.
"""

import importlib
import sys
import time
from typing import Any

_BATCH = 64


def main(device: str, threads: str, root: str, list_file: str, seconds: str = "") -> None:
    dali: Any = importlib.import_module("nvidia.dali")
    on_gpu = device == "gpu"
    pipeline = dali.Pipeline(_BATCH, int(threads), 0 if on_gpu else None)
    with pipeline:
        files, _ = dali.fn.readers.file(file_root=root, file_list=list_file, name="files")
        images = dali.fn.decoders.image(
            files, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True
        )
        images = dali.fn.resize(images, size=[256, 256], antialias=False)
        # The quickest way that we know to BGR planes. Asking the decoder for BGR is far slower.
        images = dali.fn.color_space_conversion(
            images, image_type=dali.types.RGB, output_type=dali.types.BGR
        )
        pipeline.set_outputs(dali.fn.crop_mirror_normalize(images, dtype=dali.types.UINT8))
    pipeline.build()
    if seconds:
        print(_rate(pipeline, float(seconds)))
        return
    for _ in range(0, pipeline.epoch_size("files"), _BATCH):
        pipeline.run()


def _rate(pipeline: Any, seconds: float) -> float:
    pipeline.run()
    started, images = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < seconds:
        images += len(pipeline.run()[0])
    return images / spent


if __name__ == "__main__":
    main(*sys.argv[1:])
