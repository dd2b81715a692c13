"""What a dataset's card and the names of its folders and files say of its splits and configs."""

import contextlib
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from convert import text
from convert.dataset import hub_card
from convert.dataset.shard_files import format_by_name
from convert.errors import AccessError, ConvertError, ignoring_damage
from convert.formats.manifest import Store
from convert.paths import common_folder

Splits = dict[Path, str | None]
"""Each shard's split."""

_WORDS = "train|validation|valid|val|dev|test"
_WORD = re.compile(rf"(?<![a-z])({_WORDS})(?![a-z])")
# The Hub's own conversion writes partial-train/ and train-part0/ for large datasets.
_FOLDER = re.compile(r"(?:partial-)?(.+?)(?:-part[0-9]+)?", re.DOTALL)
_TFDS_NAME = re.compile(r"\w+-([a-z]\w*)\.tfrecord-[0-9]+-of-")
_HUB_NAME = re.compile(r"([a-z]\w*)-[0-9]+-of-")
_CARD_LEVELS = 2  # As in data/CONFIG/.


def is_split_name(name: str) -> bool:
    return bool(re.fullmatch(_WORDS, _folder_word(name)))


def stores_of(splits: Mapping[Path, str | None]) -> list[Store]:
    """Split by split, and with part-9 before part-10."""

    def order(file: Path) -> tuple[str, list[str | int], Path]:
        pieces = enumerate(re.split(r"([0-9]+)", os.fspath(file)))
        return splits[file] or "", [int(piece) if at % 2 else piece for at, piece in pieces], file

    return [Store(file, named_split=splits[file]) for file in sorted(splits, key=order)]


def by_names(top: Path, files: Iterable[Path]) -> dict[Path, Splits]:
    """The shards below `top`, under the folder of each config."""
    folders = defaultdict[Path, list[Path]](list)
    for file in files:
        folders[file.parent].append(file)
    named = {folder: _by_file_names(own) for folder, own in folders.items()}
    # A folder called test may also be a whole dataset, with several splits in it.
    split_folders = {
        folder: found
        for folder, splits in named.items()
        if len(_usual(splits)) < 2 and (found := _split_folder(top, folder))
    }
    parents = {found.parent for found in split_folders.values()}
    configs = defaultdict[Path, Splits](dict)
    for folder, splits in named.items():
        is_beside_splits = folder.parent in parents and folder.name != "data" and not _usual(splits)
        if found := split_folders.get(folder, folder if is_beside_splits else None):
            configs[found.parent] |= dict.fromkeys(splits, _folder_word(found.name))
        elif folder == top and is_split_name(top.name) and not _usual(splits):
            configs[top] |= dict.fromkeys(splits, _folder_word(top.name))
        else:
            configs[folder] |= splits
    if top in configs and top / "data" in configs:
        configs[top] |= configs.pop(top / "data")
    return dict(sorted(configs.items()))


def by_card(files: list[Path]) -> list[tuple[hub_card.Config, Splits]]:
    """The configs that have some of these shards. Of two with the same shards, one is enough."""
    common = common_folder(files)
    cards = filter(None, map(hub_card.configs, [common, *common.parents][: _CARD_LEVELS + 2]))
    present, found = set(files), dict[frozenset[Path], tuple[hub_card.Config, Splits]]()
    for config in next(cards, []):
        splits: Splits = {}
        for file, split in config.files():
            if file in present and splits.setdefault(file, split) != split:
                raise ConvertError(
                    f"{text.show(config.folder / hub_card.NAME)} puts {text.show(file.name)} in "
                    f"both {splits[file]} and {split}. Correct its data_files, or name the "
                    "shards with a pattern, such as 'FOLDER/train-*'."
                )
        if splits:
            found.setdefault(frozenset(splits), (config, splits))
    return list(found.values())


def pattern_of(config: hub_card.Config) -> str:
    """What to type for this config's shards."""
    patterns = [pattern for _, pattern in config.patterns]
    joined = patterns[0] if len(patterns) == 1 else f"{{{','.join(patterns)}}}"
    return shlex.quote(text.show(config.folder / joined))


def splits_of(files: list[Path]) -> Splits:
    """For shards that were named one by one, and so are read together wherever they lie."""
    top = common_folder(files)
    splits = {file: split for own in by_names(top, files).values() for file, split in own.items()}
    with ignoring_damage():  # The names will do, if the card contradicts itself.
        for _, declared in by_card(files):
            splits |= {file: split for file, split in declared.items() if split}
    return splits


def folders_above(shard: Path) -> list[Path]:
    """A shard's folder, and those above it that belong to the same dataset."""
    folders = [shard.parent]
    if is_split_name(folders[-1].name):
        folders.append(folders[-1].parent)
    if folders[-1].name == "data":
        folders.append(folders[-1].parent)
    above = list(folders[-1].parents)[:_CARD_LEVELS]
    nearest = next(filter(hub_card.head, [*folders, *above]), None)
    if nearest in above and _is_about(nearest, shard):
        folders += above[: above.index(nearest) + 1]
    return folders


def neighbours(shard: Path) -> list[Path]:
    """The files that may be shards of the same dataset. No tree is walked for them."""
    for folder in folders_above(shard):
        listed = ({file for file, _ in config.files()} for config in hub_card.configs(folder))
        if holding := [files for files in listed if shard in files]:
            smallest = min(holding, key=len)
            return sorted(smallest)
    folders, parent = [shard.parent], shard.parent.parent
    if is_split_name(shard.parent.name):
        holds_only_splits = parent.name == "default"
        with contextlib.suppress(AccessError):
            beside = parent.glob("[!.]*/")
            folders = [f for f in beside if holds_only_splits or is_split_name(f.name)]
    return sorted(file for folder in folders for file in folder.glob("[!.]*"))


def _is_about(top: Path, shard: Path) -> bool:
    """Whether the card in `top` describes a shard in a subfolder, and not some other dataset."""
    if configs := hub_card.configs(top):
        return any(file == shard for config in configs for file, _ in config.files())
    others = (*top.glob("*"), *top.glob("data/*"))
    return not any(format_by_name(file.name) for file in others)


def _folder_word(name: str) -> str:
    match = _FOLDER.fullmatch(name)
    return match[1] if match else name


def _split_folder(top: Path, folder: Path) -> Path | None:
    """The innermost folder below `top` that is named as a split, from `folder` up."""
    below = [folder, *folder.parents][: len(folder.relative_to(top).parts)]
    return next((place for place in below if is_split_name(place.name)), None)


def _usual(splits: Splits) -> set[str]:
    return {split for split in splits.values() if split and re.fullmatch(_WORDS, split)}


def _by_file_names(files: list[Path]) -> Splits:
    """Where the Hub and TFDS put a split's name, any word is one, but only beside another."""
    words = {file: _split_word(file.name) for file in files}
    spellings = defaultdict[str | None, set[str | None]](set)
    for word, whole in words.values():
        spellings[word].add(whole)
    splits: Splits = {}
    for file, (word, whole) in words.items():
        is_one_of_several = len(spellings[word] - {None}) > 1  # As test_a and test_b are.
        is_whole = is_one_of_several and word and whole and whole.startswith(word)
        splits[file] = whole if is_whole or not word else word
    is_alone = len(set(splits.values()) - {None}) == 1 and not _usual(splits)
    return dict.fromkeys(files) if is_alone else splits


def _split_word(name: str) -> tuple[str | None, str | None]:
    """The usual word for a split in a file's name, and all that stands in the place of one."""
    tfds = _TFDS_NAME.match(name)
    whole, word = tfds or _HUB_NAME.match(name), _WORD.search(tfds[1] if tfds else name)
    return word[1] if word else None, whole[1] if whole else None
