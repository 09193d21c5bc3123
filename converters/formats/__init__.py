"""Readers of file formats, which know nothing about particular datasets."""
