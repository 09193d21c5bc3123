"""Which samples come when, on which rank, and with which random numbers."""
