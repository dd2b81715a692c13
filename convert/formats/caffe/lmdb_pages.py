"""The pages of a 64-bit LMDB 0.9.

The first two are meta pages, which point to the tree's root. A branch or a leaf has a header, then
its nodes' offsets, and the nodes at its end. A value too large for a leaf lies in overflow pages.
"""

import struct

PAGE_HEADER = struct.Struct("=Q2xHHH")  # Page number, kind, start and end of the free space.
OVERFLOW_HEADER = struct.Struct("=Q2xHI")  # Page number, kind, number of pages.
NODE = struct.Struct("=IHH")  # The value's size or a child's page, flags, the key's size.
U16, U64 = struct.Struct("=H"), struct.Struct("=Q")
BRANCH, LEAF, OVERFLOW, META = 1, 2, 4, 8
BIG_DATA = 1  # The flag of a node that holds the number of its value's first page.
INTEGER_KEYS = 8  # The flag of the tree of free pages.
MAGIC, NO_PAGE, MAX_KEY_SIZE = 0xBEEFC0DE, 2**64 - 1, 511
