"""How a job is carried out."""

from typing import NamedTuple


class Runtime(NamedTuple):
    """The options of the same names. None of them changes a record, so a resume may change them."""

    device: str
    gpus: tuple[int, ...] | None
    workers: int | None
    readers: int | None
    read_order: str
    cluster: str | None
    on_error: str
    max_skipped: int | str | None
    check_size: bool
    check_space: bool
    checkpoint_seconds: float
    image_timeout: float
