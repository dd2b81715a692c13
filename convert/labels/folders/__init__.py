"""A ROOT without a LIST, which has a folder for each class."""
