"""Running the Python steps of a recipe, and the items of a live dataset, in worker processes."""
