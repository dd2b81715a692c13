"""Class folders in val/ and in the train/ beside it, which must get the same numbers."""

import os
import shlex
from collections.abc import Sequence

from convert import text
from convert.errors import doubt
from convert.labels.classes import class_name, in_order
from convert.labels.files.names import SPLITS, is_junk
from convert.labels.textfile import as_name, without_query
from convert.paths import is_url
from convert.storage.root import FileRoot

_TRAINING = (b"train", b"training")


def check_siblings(classes: Sequence[str], location: str, root: FileRoot) -> bool:
    """Whether another split lies beside ROOT. Raises if train/ numbers the classes otherwise."""
    path = without_query(location).rstrip("/") if is_url(location) else os.path.abspath(location)
    own = os.fsencode(os.path.basename(path)).lower()
    if own not in SPLITS:
        return False
    siblings = (folder[:-1] for folder in root.folders_beside(b"", 1))
    beside = sorted(name for name in siblings if name.lower() in SPLITS - {own})
    training = [name for name in beside if name.lower() in _TRAINING]
    if own in _TRAINING or not training:
        return bool(beside)
    depth = max(name.count("/") for name in classes) + 1
    folders = {f for f in root.folders_beside(training[0] + b"/", depth) if not is_junk(f)}
    names = {class_name(as_name(folder[:-1])) for folder in folders}
    parents = {name.rpartition("/")[0] for name in names}
    theirs = in_order(names - (parents - set(classes)))
    if names.isdisjoint(classes):  # As in few-shot sets, or where test/images/ has no labels.
        return False
    for number, (name, other) in enumerate(zip(classes, theirs, strict=False)):
        if name != other:
            sibling = text.show(os.path.join(os.path.dirname(path), os.fsdecode(training[0])))
            advice = f"Add --classes {shlex.quote(sibling + '/' * is_url(location))}"
            if not names.issuperset(classes):
                advice = "List the classes of both in a file, and give that to each as --classes"
            doubt(
                f"the number {number} would be '{text.show(name)}' in {text.show(location)}, but "
                f"'{text.show(other)}' in {sibling}. {advice}."
            )
    return True
