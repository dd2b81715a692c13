"""`convert audit`: copies, leaks between splits, conflicting labels and blank images."""
