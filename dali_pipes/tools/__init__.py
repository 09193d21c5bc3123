"""Tools built on the loader: the profiler, the benchmark, the doctor and previews."""
