"""One-off measurements for the manual. Run each from the repository with `python -m`."""
