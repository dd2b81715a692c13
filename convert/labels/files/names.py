"""What a file's name tells about it."""

import re
from collections.abc import Iterable

from convert.entries import IMAGE_SUFFIX

ENDS_AS_IMAGE = re.compile(IMAGE_SUFFIX + rb'"?$', re.IGNORECASE)
_JUNK = re.compile(
    rb"(?:^|/)(?:\.(?!\.?/)|(?:__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information)/"
    rb"|(?:(?:eh)?thumbs\.db|desktop\.ini|Icon\r)$)|:Zone\.Identifier$",
    re.IGNORECASE,
)
# Content decides what is an image, so a file is ignored only if its name rules that out.
_NOT_AN_IMAGE = re.compile(
    rb"(?:\.(?:txt|md|rst|csv|tsv|json|jsonl|xml|xmp|aae|ya?ml|toml|ini|cfg|log|html?|pdf|docx?"
    rb"|xlsx?|py|pyc|ipynb|sh|mat|npy|npz|pkl|db|cache|md5|lnk|url|zip|tar|gz|tgz|mp4|mov|avi)"
    rb"|\.(?:7z|rar|bz2|tbz2?|t?xz|zst|lz4|names|data|caption|parquet|safetensors)"
    rb"|\.(?:mdb|binaryproto|prototxt|caffemodel|pt|pth|h5|cls)|(?:^|/)(?:README|LICEN[CS]E|COPYING))$",
    re.IGNORECASE,
)
SPLITS = {b"train", b"training", b"val", b"valid", b"validation", b"test", b"testing"}
_SPLIT_LIKE = re.compile(
    rb"(?i)([a-z0-9]+[_-])?(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)"
    rb"([_-]?(set|data|images|[0-9]+))?"
)


def is_like_split(name: bytes) -> bool:
    """Also such as train2017 or seg_test, which by itself might be a class."""
    return bool(_SPLIT_LIKE.fullmatch(name))


def is_junk(name: bytes) -> bool:
    """Hidden files, and what file managers leave behind."""
    return bool(_JUNK.search(name))


def may_be_image(name: bytes) -> bool:
    return not _NOT_AN_IMAGE.search(name)


def enclosing_folder(paths: Iterable[bytes]) -> bytes:
    """The one top folder around everything, as an archive often has, if there is one."""
    tops = {b"".join(path.partition(b"/")[:2]) for path in paths}
    return tops.pop() if len(tops) == 1 else b""
