"""The machine: disks, cores and memory, GPUs, signals and child processes."""
