"""Caffe's stores of Datums, in LMDB or LevelDB."""
