"""What we store: each format's writer stands beside its reader."""
