"""One numbering of the classes for all the splits of a recipe."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from convert import text
from convert.errors import ConvertError, log
from convert.job import Job
from convert.labels.cifar import is_cifar
from convert.run.source import load

Names = tuple[str, ...]
_EXAMPLES = 5


@contextlib.contextmanager
def one_numbering(jobs: Mapping[str, Job], chosen: Collection[str]) -> Iterator[dict[str, Job]]:
    """The chosen jobs. One that would number its classes in its own way gets a file of all."""
    found: dict[str, Names] = {}
    for split, job in jobs.items() if len(jobs) > 1 else ():
        try:
            found |= {split: names} if (names := _class_names(job)) else {}
        except ConvertError:
            if split in chosen:
                raise
    shared = _shared(found, [split for split in found if jobs[split].classes])
    agreed = {split: jobs[split] for split in chosen}
    with tempfile.TemporaryDirectory(prefix="convert-") as folder:
        (path := Path(folder, "classes.json")).write_text(json.dumps(shared))
        for split in (split for split in chosen if found.get(split, shared) != shared):
            if jobs[split].classes:
                log.warning(
                    f"the classes of {split} are not those of the other splits. For one numbering, "
                    "give all splits the same file of classes, with every class in it."
                )
                continue
            agreed[split] = replace(jobs[split], classes=path)
            _warn_of_missing(split, found[split], shared)
        yield agreed


def _class_names(job: Job) -> Names | None:
    """Its conversion will say all that reading it says, so this is silent."""

    def silent(_: logging.LogRecord) -> bool:
        return False

    if job.list_file is None and is_cifar(job):
        return None
    log.addFilter(silent)
    try:
        return load(job)[0].classes
    finally:
        log.removeFilter(silent)


def _shared(found: Mapping[str, Names], fixed: list[str]) -> Names:
    """A file of classes keeps its order, and so does a split that has them all."""
    every = {name for names in found.values() for name in names}
    complete = (names for names in found.values() if len(names) == len(every))
    start = found[fixed[0]] if fixed else next(complete, ())
    return (*start, *sorted(every - set(start)))


def _warn_of_missing(split: str, own: Names, shared: Names) -> None:
    if missing := sorted(set(shared) - set(own)):
        shown = ", ".join(map(text.show, missing[:_EXAMPLES]))
        log.warning(
            f"{split} has no image of {len(missing):,} of the {len(shared):,} classes: {shown}"
            f"{' and others' if missing[_EXAMPLES:] else ''}. All splits share one numbering."
        )
