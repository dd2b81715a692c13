"""Carrying a job out: workers, shards, checkpoints."""
