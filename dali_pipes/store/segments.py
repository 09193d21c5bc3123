"""What updates leave in a store: earlier snapshots, and the files that only those need."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dali_pipes.cache import locked
from dali_pipes.store import manifest
from dali_pipes.store.manifest import SEGMENT, Manifest
from dali_pipes.store.remote import Remote


def reclaim(location: Path | Remote) -> int:
    """Delete what the newest snapshot does not need, and give its size in bytes."""
    if isinstance(location, Remote):
        sizes = location.sizes()
        unused = _unused(location.opened(), sizes)
        for name in unused:
            location.remove(name)
        return sum(sizes[name] for name in unused)

    manifest.read(location)  # which refuses what is no store
    with locked(location):
        files = {str(path.relative_to(location)): path for path in location.rglob("*")}
        freed = 0
        for name in _unused(manifest.read(location), files):
            freed += files[name].stat().st_size
            files[name].unlink()
        for folder in location.glob(f"{SEGMENT}*"):
            with suppress(OSError):  # it still has files
                folder.rmdir()
    return freed


def _unused(newest: Manifest, names: Iterable[str]) -> list[str]:
    """A user's own files stay, and so does the segment of an update that is under way."""
    retired = {"/".join(parts) for parts in newest.retired}
    needed = set(map(newest.path_of, newest.files))
    segments = tuple(manifest.segment_prefix(number) for number in range(newest.updates + 1))
    return [
        name
        for name in names
        if name not in needed and (name in retired or (name.startswith(segments) and "/" in name))
    ]
