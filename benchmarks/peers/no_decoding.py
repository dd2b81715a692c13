"""no_decoding.py WORDS...: the real command, with a decoder that leaves the pixels blank."""

from collections.abc import Iterator

import numpy as np

from convert.cli.main import main
from convert.decode.base import Room
from convert.entries import Row
from convert.picture import Picture
from convert.stats import Metrics
from convert.workers import worker

_SHAPE = 3, 256, 256


class Blank:
    bytes_at_once = 32 << 20

    def pictures(
        self, items: list[tuple[Row, bytes]], metrics: Metrics, room: Room | None = None
    ) -> Iterator[Picture]:
        for row, _ in items:
            if room and (pixels := room(row, _SHAPE)) is not None:
                yield Picture(_SHAPE, pixels, in_place=True)
            else:
                yield Picture(_SHAPE, np.zeros((256, 256, 3), np.uint8))


if __name__ == "__main__":
    worker.open_decoder = lambda policy, device: Blank()  # The workers are forked, and keep this.
    main()
