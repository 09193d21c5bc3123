"""The audit: a dataset's statistics, duplicates, conflicting labels and leaks."""
