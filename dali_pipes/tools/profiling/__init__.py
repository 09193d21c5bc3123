"""The profiler. It starts in `run.py`."""
