"""An unfinished LMDB of checkpoint version 1, which the LMDB library wrote.

Its leaves and values stay where they are, under new branches. Its other pages become free.
"""

import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from convert.formats.caffe.lmdb_builder import Counts, TreeBuilder, child_node
from convert.formats.caffe.lmdb_tree import BIG_DATA, NODE, OVERFLOW_HEADER, PAGE_HEADER, U64, Tree


def upgrade_tree(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    """From the store's two meta pages to a TreeBuilder's state. No file is changed."""
    tree = Tree(folder, list(map(bytes.fromhex, state["roots"])))
    size, leaves = tree.meta.page_size, tree.leaves()
    if (tree.size, size) != (state["size"], state["page_size"]):
        raise ValueError("its checkpoint does not describe it")
    counts, nodes = Counts(leaves=len(leaves[:-1]), entries=len(tree)), []
    used = np.zeros(tree.size // size, np.bool_)
    used[[0, 1, *(leaf.page for leaf in leaves[:-1])]] = True
    with open(folder / "data.mdb", "rb", buffering=0) as file:
        for leaf in leaves:
            nodes = list(_nodes(os.pread(file.fileno(), size, leaf.page * size)))
            for node in nodes:
                value_size, flags, _ = NODE.unpack_from(node)
                if flags == BIG_DATA:
                    (first,) = U64.unpack(node[-U64.size :])
                    pages = -(-(OVERFLOW_HEADER.size + value_size) // size)
                    used[first : first + pages] = True
                    counts.overflow += pages
    children = [child_node(leaf.low, leaf.page) for leaf in leaves[:-1]]
    edge = [nodes, children] if children else [nodes]  # The last leaf is open again.
    return TreeBuilder(size, len(used), counts, edge, np.flatnonzero(~used).tolist()).to_json()


def _nodes(leaf: bytes) -> Iterator[bytes]:
    for start in array("H", leaf[PAGE_HEADER.size : PAGE_HEADER.unpack_from(leaf)[2]]):
        value_size, flags, key_size = NODE.unpack_from(leaf, start)
        yield leaf[start:][: NODE.size + key_size + (U64.size if flags == BIG_DATA else value_size)]
