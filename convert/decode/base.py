"""What every decoder is given, and what it gives back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from convert.decode.header import Header
from convert.decode.plan import Plan
from convert.errors import BadImageError
from convert.metrics import Metrics
from convert.picture import Pixels


@dataclass(slots=True)
class Work:
    """One image on its way from its plan to its pixels."""

    name: bytes
    data: bytes
    """Its file. Empty if the source gave pixels."""
    plan: Plan
    pixels: Pixels | None = None
    """Once decoded, as they are to be stored. A file that is kept has them only if needed."""
    into: Pixels | None = None
    """Their place inside the record, which a decoder may fill, and then give as `pixels`."""
    end: int = 0
    """Once the kernel has read all of its file: the size through the end marker."""


Step = Work | BadImageError
"""A bad image passes through the later stages as its reason."""


class Decoder(Protocol):
    """Carries plans out, as far as the pixels."""

    bytes_at_once: int
    """It is given files up to this size together. With 0, one at a time."""

    def read_header(self, data: bytes) -> Header: ...

    def decode(self, images: Iterable[Step], metrics: Metrics) -> Iterator[Step]:
        """One result for each image, in order."""
