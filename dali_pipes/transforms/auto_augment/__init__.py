"""Augmentation policies, which give each sample randomly chosen operations."""
