"""no_decoding.py WORDS...: the real command, with a decoder that leaves the pixels blank."""

from collections.abc import Iterable, Iterator

import numpy as np

from convert.cli.main import main
from convert.decode.base import Step, Work
from convert.decode.header import Header
from convert.metrics import Metrics
from convert.workers import worker

_HEADER = Header("JPEG", (256, 256), "RGB", baseline=True)


class Blank:
    bytes_at_once = 32 << 20

    def read_header(self, data: bytes) -> Header:
        return _HEADER

    def decode(self, images: Iterable[Step], metrics: Metrics) -> Iterator[Step]:
        for image in images:
            if isinstance(image, Work):
                image.pixels = (
                    np.zeros((256, 256, 3), np.uint8) if image.into is None else image.into
                )
            yield image


if __name__ == "__main__":
    worker.open_decoder = lambda policy, device: Blank()  # The workers are forked, and keep this.
    main()
