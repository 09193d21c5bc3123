"""The DALI operators that each device uses for an operation."""
