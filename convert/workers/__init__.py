"""The processes that read, decode and serialize, and the memory that they share with us."""
