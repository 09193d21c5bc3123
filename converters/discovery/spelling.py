"""Finding a listed file whose name was written on another operating system."""

import functools
import os
import unicodedata
from pathlib import Path


def on_disk(path: Path) -> Path:
    """`path` if it exists, or else its one match apart from case, accent form and backslashes."""
    if os.path.lexists(path):
        return path
    path = Path(str(path).replace("\\", "/"))
    parent = path.parent if path.parent == path else on_disk(path.parent)
    if os.path.lexists(parent / path.name) or not parent.is_dir():
        return parent / path.name
    matches = _listing(parent, parent.stat().st_mtime_ns).get(folded(path.name), [])
    return parent / (matches[0] if len(matches) == 1 else path.name)


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@functools.lru_cache(maxsize=64)
def _listing(folder: Path, changed: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder):
        names.setdefault(folded(name), []).append(name)
    return names
