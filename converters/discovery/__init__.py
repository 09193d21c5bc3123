"""Finding a dataset's files, splits and classes."""
