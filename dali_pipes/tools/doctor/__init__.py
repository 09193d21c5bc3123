"""Checking a machine's driver, DALI, torch and CUDA libraries."""
