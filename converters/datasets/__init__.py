"""One module for each family of datasets."""
