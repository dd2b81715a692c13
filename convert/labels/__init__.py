"""From a LIST or from class folders to entries: names with their labels."""
