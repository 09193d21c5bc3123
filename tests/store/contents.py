"""All that a store gives, in a form that can be compared."""

import os

import numpy as np
import torch

from tests.helpers import samples_of


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, torch.Tensor | np.ndarray):
        values = np.asarray(value)
        return values.shape, values.tobytes()
    return value


def contents(store, **options):
    """Each sample's name, its pixels and all its targets."""
    names = [name for name in store.fields if name not in ("image", "video")]
    if "objects" in names:
        options["target_keys"] = "all"
    found = samples_of(store, target=("filename", "original_size", *names), **options)
    return plain(found)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def spoil(*paths):
    """Make files unreadable, but leave their sizes and times, by which an update judges them."""
    for path in paths:
        status = path.stat()
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
