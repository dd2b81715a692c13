"""The files under ROOT: what their names tell, and which of them a LIST means."""
