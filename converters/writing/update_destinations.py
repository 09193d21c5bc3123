"""Finding the store that `update=True` means, in a folder, in the cache or at a URL."""

import glob
from contextlib import suppress
from pathlib import Path

from dali_pipes.converters.writing import reuse, segment, staging
from dali_pipes.converters.writing.destinations import (
    OR_ANEW,
    Conversion,
    cache_path,
    warn_of_skipped,
    writer_for,
)
from dali_pipes.converters.writing.updating import Update
from dali_pipes.errors import OptionError, SourceError, StoreError
from dali_pipes.store import Store, manifest
from dali_pipes.store.manifest import Manifest
from dali_pipes.store.reader import StoreReader
from dali_pipes.store.remote import Remote
from dali_pipes.store.store import fetched, store_of
from dali_pipes.store.stream import DEFAULT_LIMIT, DeferredReader, StreamReader


def updated(conversion: Conversion, out: Path | Remote | None) -> Store | None:
    """The store at `out`, brought up to date. None if there is none yet."""
    out = out or _newest_in_cache(conversion)
    if isinstance(out, Remote):
        return _at_url(conversion, out)
    if out is None or not staging.holds_store(out):
        return None
    # Checked before the lock, so that a store that is up to date also opens on a read-only disk.
    if _is_stale(conversion, manifest.read(out), out):
        with staging.workspace(out) as space:
            old = StoreReader(out)  # another process may have updated it meanwhile
            is_stale = _is_stale(conversion, old.manifest, out)
            if is_stale and (new := _write_segment(conversion, space, old)):
                segment.publish(space.built, out, old, new)
    return conversion.reused(conversion.opened(out))


def _at_url(conversion: Conversion, remote: Remote) -> Store | None:
    """Only the columns are fetched, and only the segment is sent."""
    with staging.workspace(cache_path(conversion.origin, [remote.url])) as space:
        if (found := remote.manifest()) is None:
            return None
        if _is_stale(conversion, found, remote.url):
            old = StreamReader(remote, DEFAULT_LIMIT)
            if new := _write_segment(conversion, space, old):
                remote.upload(space.built, new, None)
    found = remote.opened()
    reader = DeferredReader(remote, found) if found.shards else fetched(remote, found)
    return conversion.reused(store_of(reader))


def _is_stale(conversion: Conversion, old: Manifest, where: object) -> bool:
    if how := reuse.other_dataset(old, conversion.origin, conversion.options):
        raise StoreError(f"{where} holds a store {how}, so it cannot be updated; {OR_ANEW}.")
    return conversion.found.files is None or bool(conversion.difference(old))


def _write_segment(
    conversion: Conversion, space: staging.Workspace, old: StoreReader
) -> Manifest | None:
    if conversion.found.objection:
        raise SourceError(conversion.found.objection)
    space.clear_built()
    contents = conversion.found.read(space.scratch)
    update = Update(old, conversion.job, conversion.origin, conversion.options)
    new = update.write(space, contents, writer_for(contents))
    if new:
        warn_of_skipped(new)
    return new


def _newest_in_cache(conversion: Conversion) -> Path | None:
    """The cache's store of this source. One that is up to date comes first."""
    origin, options = conversion.origin, conversion.options
    if conversion.found.files is None or "labels" in options:  # a `Subset` has the whole's root
        raise OptionError("A dataset object needs out=, to say which store is to be updated.")
    stores, name = cache_path(origin, []).parent, cache_path(origin, []).name.rpartition("-")[0]
    candidates = []
    for folder in stores.glob(f"{glob.escape(name)}-*"):
        with suppress(StoreError):
            old = manifest.read(folder)
            if old.source.root == origin.root and not reuse.other_dataset(old, origin, options):
                written = (folder / manifest.FILENAME).stat().st_mtime_ns
                candidates.append((not conversion.difference(old), written, folder))
    return max(candidates)[-1] if candidates else None
