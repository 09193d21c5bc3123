"""Compressed pictures and sound as a store holds them. PyAV is imported only to decode."""
