"""The pages of a 64-bit LMDB 0.9.

The first two each hold a root. A branch or a leaf has a head, then its nodes' offsets, and the
nodes themselves at its end. A value too large for a leaf lies in a run of pages of its own.
"""

import struct

HEAD = struct.Struct("=Q2xHHH")  # Its number, its kind, and where its spare room begins and ends.
RUN = struct.Struct("=Q2xHI")  # A large value's first page: number, kind, pages.
NODE = struct.Struct("=IHH")  # The value's size or a child's page, flags, the key's size.
U16, U64 = struct.Struct("=H"), struct.Struct("=Q")
BRANCH, LEAF, OVERFLOW, META = 1, 2, 4, 8
LARGE = 1  # The flag of a node that holds the number of its value's first page.
INTEGER_KEYS = 8  # The flag of the tree of free pages.
MAGIC, NO_PAGE, LONGEST_KEY = 0xBEEFC0DE, 2**64 - 1, 511
