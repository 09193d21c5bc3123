"""What runs behind a loader: the prefetch thread, collation, and CUDA streams."""
