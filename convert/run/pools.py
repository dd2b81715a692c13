"""The pool of workers for a conversion."""

from pathlib import Path

from convert.decode.dali.request import takes_any
from convert.run.devices import devices_for
from convert.run.resolve import Conversion
from convert.run.strategy import choose_workers, choose_writers
from convert.workers.batch import Locator, Setup
from convert.workers.pool import Pool


def open_pool(
    conversion: Conversion,
    device: str,
    locator: Locator,
    shards: int = 1,
    hashes: Path | None = None,
    only_hashes: bool = False,
) -> Pool:
    settings, entries, root = conversion
    runtime, workers = settings.runtime, choose_workers(settings.runtime.workers)
    setup = Setup(
        root=root,
        format=settings.format,
        schema=settings.schema,
        readers=runtime.readers,
        image_timeout=runtime.image_timeout,
        needs_dali=device != "cpu" and takes_any(settings.schema.policy, entries),
        splits=tuple(settings.sharding.split or ()),
        hashes=hashes,
        only_hashes=only_hashes,
    )
    devices = devices_for(device, runtime.gpus, workers)
    return Pool(setup, devices, locator, choose_writers(workers, shards))
