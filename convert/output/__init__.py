"""Where a run writes: OUT.partial with its checkpoints, and the way from there to OUT."""
