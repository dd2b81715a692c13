"""Where bytes come from: a folder, an archive or a URL."""
