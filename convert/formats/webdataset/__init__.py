"""WebDataset: tar shards in which a sample is the neighbouring files that share a key."""
