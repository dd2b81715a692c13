"""Public datasets whose files are in a format of their own."""
