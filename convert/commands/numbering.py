"""One numbering of the classes for all the splits of a recipe."""

import contextlib
import json
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from convert import text
from convert.dataset.classes import join
from convert.errors import ConvertError, log, silenced
from convert.job import Job
from convert.labels.known.cifar import is_cifar
from convert.run.source import class_names

_Names = tuple[str, ...]
_EXAMPLES = 5


@contextlib.contextmanager
def shared_numbering(jobs: Mapping[str, Job], chosen: Collection[str]) -> Iterator[dict[str, Job]]:
    """The chosen jobs. Any that would number its classes differently is given the shared list."""
    found: dict[str, _Names] = {}
    for split, job in jobs.items():
        try:
            if len(jobs) > 1 and (names := _class_names(job)):
                found[split] = names
        except ConvertError:
            if split in chosen:
                raise
    shared = _shared(found, [split for split in found if jobs[split].classes])
    numbered = {split: jobs[split] for split in chosen}
    with tempfile.TemporaryDirectory(prefix="convert-") as folder:
        (path := Path(folder, "classes.json")).write_text(json.dumps(shared))
        # Neither a sibling folder nor an overwritten dataset may then decide the numbers.
        differ = any(names != shared for names in found.values())
        for split in (s for s in chosen if s in found and (differ or jobs[s].overwrite)):
            if jobs[split].classes:
                if found[split] != shared:
                    raise ConvertError(
                        f"the classes of {split} are not those of the other splits. Give all "
                        "splits the same file of classes, with every class in it."
                    )
                continue
            numbered[split] = replace(jobs[split], classes=path)
            _warn_of_missing(split, found[split], shared)
        yield numbered


def _class_names(job: Job) -> _Names | None:
    if job.list_file is None and is_cifar(job.root):
        return None
    with silenced():  # The conversion reads the labels again, and warns then.
        return class_names(job)


def _shared(found: Mapping[str, _Names], fixed: list[str]) -> _Names:
    """A file of classes keeps its order, and so does a split that has them all."""
    every = join(list(found.values()))
    return (*found[fixed[0]], *sorted(set(every) - set(found[fixed[0]]))) if fixed else every


def _warn_of_missing(split: str, own: _Names, shared: _Names) -> None:
    if missing := sorted(set(shared) - set(own)):
        shown = ", ".join(map(text.show, missing[:_EXAMPLES]))
        log.warning(
            f"{split} has no image of {len(missing):,} of the {len(shared):,} classes: {shown}"
            f"{' and others' if missing[_EXAMPLES:] else ''}. All splits share one numbering."
        )
