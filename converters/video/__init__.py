"""Reading videos with PyAV, and writing them in forms that DALI decodes."""
