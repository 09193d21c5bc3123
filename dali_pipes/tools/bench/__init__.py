"""All benchmarks: races against other loaders, and scripts that run with `python -m`."""
