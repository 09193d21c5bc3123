"""Turning datasets into stores. Nothing here imports torch or DALI."""
