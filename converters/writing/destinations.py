"""Reusing the store that is at a destination, or writing one there."""

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from dali_pipes.aliases import JsonObject
from dali_pipes.cache import cache_folder, locked
from dali_pipes.converters.source import Contents, Source
from dali_pipes.converters.writing import reuse, staging, writer
from dali_pipes.converters.writing.image_writer import ImageWriter
from dali_pipes.converters.writing.shared_destination import SharedDestination, UnreachableError
from dali_pipes.errors import SourceError, StoreError, listing, warn
from dali_pipes.progress import tell
from dali_pipes.store import Store, manifest
from dali_pipes.store.manifest import REVISION, Manifest, Origin
from dali_pipes.store.remote import Remote
from dali_pipes.store.store import fetched, store_of
from dali_pipes.store.stream import DeferredReader

OR_ANEW = "pass overwrite=True to replace it, or choose another out="


@dataclass(frozen=True)
class Conversion:
    """One call of `convert`, which can go to a folder or to a URL."""

    found: Source
    origin: Origin
    options: JsonObject
    job: writer.Job
    overwrite: bool

    def at(self, out: Path | Remote | None) -> Store:
        return self.at_url(out) if isinstance(out, Remote) else self.in_folder(out)

    def earlier_store(self, out: Path | Remote | None, fault: str) -> Store | None:
        """The store that this call made in a version which had this fault, if it is there."""
        found = [
            location
            for location, old in self._stores_like_this(out)
            if old.source.revision < REVISION
        ]
        if not found:
            return None
        store = self.at(found[0])
        warn(
            f"{store.source.title} is reused, but an earlier version {fault}; pass overwrite=True "
            "to correct that."
        )
        return store

    def is_done_at(self, out: Path | Remote | None) -> bool:
        """Whether this version has already made the store."""
        return any(old.source.revision >= REVISION for _, old in self._stores_like_this(out))

    def _stores_like_this(
        self, out: Path | Remote | None
    ) -> Iterator[tuple[Path | Remote, Manifest]]:
        """The one at `out`, or else in the cache, that have this source and these options."""
        short = cache_path(self.origin, [self.origin.root, self.options])
        pattern = f"{glob.escape(short.name)}*"
        locations: Sequence[Path | Remote] = [out] if out else sorted(short.parent.glob(pattern))
        for location in locations:
            if isinstance(location, Remote):
                old = location.manifest()
            else:
                old = manifest.read(location) if manifest.is_store(location) else None
            if old and not self.difference(old):
                yield location, old

    def in_folder(self, out: Path | None) -> Store:
        found, origin = self.found, self.origin
        folder = out or self._path_in_cache()
        if found.root is not None and found.root.is_relative_to(folder):
            raise StoreError(f"out= ({folder}) contains the source {found.root}; choose another.")

        def reusable(built: Path | None = None) -> bool:
            there = staging.holds_store(folder) and not self.overwrite
            return there and self._matches(manifest.read(folder), folder, built)

        # Checked before the lock, so that a finished store also opens on a read-only disk.
        if reusable():
            return self.reused(self.opened(folder))
        with staging.workspace(folder) as space:
            if reusable():  # another process converted while this one waited
                return self.reused(self.opened(folder))
            new = self._write(space, SharedDestination(space.built, space.scratch))
            space.finish()
            if found.files is None and out is None:
                folder = cache_path(origin, [self.options, new.identity, repr(new.fields)])
                if not self.overwrite:
                    folder = self._earlier_path(folder, space.built) or folder
            if reusable(space.built):
                self._warn_of_missing(Store(folder))
            else:
                space.publish(folder)
        _summarize(new)
        return Store(folder)

    def at_url(self, remote: Remote) -> Store:
        """Convert in the cache and upload. What was written there stays as this machine's copy."""
        local = cache_path(self.origin, [remote.url])
        with locked(local.with_name(f"{local.name}-upload")):
            if (old := remote.manifest()) is None:
                remote.check_free()
            kept = None if self.overwrite else old
            if not (kept and self._matches(kept, remote)):
                if self._workers_write:
                    self._through_workers(remote, local, old)
                else:
                    self._through_cache(remote, local, old, kept)
        new = remote.opened()
        if self._workers_write and new.shards:
            return self.reused(store_of(DeferredReader(remote, new)))
        return self.reused(store_of(fetched(remote, new)))

    def opened(self, folder: Path) -> Store:
        """Images in place are read from where the source is now. A move is noted in the store."""
        store, root = Store(folder), self.origin.root
        was = store.manifest.source.root
        if not store.manifest.is_in_place or was == root:
            return store
        if not os.path.exists(was):
            with suppress(OSError):  # the store may be read-only
                manifest.write(folder, store.manifest.with_root(root))
        return Store(folder, root=root)

    @property
    def _workers_write(self) -> bool:
        """The samples of a dataset object are in the caller's hands anyway."""
        return self.job.executor is not None and self.found.files is not None

    def _write(self, space: staging.Workspace, destination: SharedDestination | None) -> Manifest:
        if self.found.objection:
            raise SourceError(self.found.objection)
        contents = self.found.read(space.scratch)
        job = replace(self.job, destination=destination if self._workers_write else None)
        try:
            return writer_for(contents).write(space, contents, job, self.origin, self.options)
        except UnreachableError as error:
            warn(f"A worker cannot reach out=, so this process writes the shards: {error}")
        space.clear_scratch()
        return self._write(space, None)

    def _through_workers(self, remote: Remote, local: Path, old: Manifest | None) -> None:
        """A store that replaces another goes into a subfolder, until its manifest switches over."""
        subfolder = _digest([old.folder, old.identity]) if old else None
        with staging.workspace(local) as space:
            destination = SharedDestination(
                space.built, space.scratch, remote.url, remote.options, subfolder
            )
            new = self._write(space, destination)
            remote.upload(space.built, msgspec.structs.replace(new, folder=subfolder), old)
            space.finish()
            (space.built / manifest.FILENAME).unlink()
            remote.keep_as_copy(space.built, new)
        _summarize(new)

    def _through_cache(
        self, remote: Remote, local: Path, old: Manifest | None, kept: Manifest | None
    ) -> None:
        # What a failed upload left here is used again, if it is still the same.
        stale = manifest.is_store(local) and (
            self.found.files is None or bool(self.difference(manifest.read(local)))
        )
        new = replace(self, overwrite=stale).in_folder(local).manifest
        if not (kept and self._matches(kept, remote, local)):
            remote.replace(local, new, old)
        shutil.rmtree(local, ignore_errors=True)

    def _path_in_cache(self) -> Path:
        """It goes by all that the store depends on. The first release left the files out."""
        short = cache_path(self.origin, [self.origin.root, self.options])
        with suppress(StoreError):
            old = None if self.found.files is None else manifest.read(short)
            if old is None or self.overwrite or not self.difference(old):
                return short
        state = [self.origin.fingerprint, self.origin.excerpt, dict(self.found.classes)]
        path = short.with_name(f"{short.name}-{_digest(state)}")
        others = list(short.parent.glob(f"{glob.escape(short.name)}*"))
        if others and not path.exists():
            tell(
                f"The cache keeps other stores of this source: {listing(others, 3)}. update=True "
                "would reuse one, and 'dali-pipes cache --prune' removes them."
            )
        return path

    def difference(self, old: Manifest) -> str | None:
        return reuse.difference(old, self.found, self.origin, self.options)

    def _earlier_path(self, path: Path, built: Path) -> Path | None:
        """Where in the cache an earlier version has put the same samples, in another form."""
        if path.exists():
            return None
        new = manifest.read(built)
        for other in path.parent.glob(f"{glob.escape(path.name.rpartition('-')[0])}-*"):
            with suppress(StoreError):
                old = manifest.read(other)
                if self.difference(old):
                    continue
                is_earlier = old.source.revision < REVISION
                if reuse.is_part_of(old, new) or (is_earlier and reuse.same_samples(other, built)):
                    return other
        return None

    def reused(self, store: Store) -> Store:
        if store.skipped and self.job.on_error == "raise":
            first = store.skipped[0]
            raise SourceError(f"{first.filename} cannot be read: {first.reason}.")
        if self.found.objection:
            warn(
                f"{store.source.title} is reused, but its labels are in doubt. "
                f"{self.found.objection}"
            )
        self._warn_of_missing(store)
        return store

    def _warn_of_missing(self, store: Store) -> None:
        columns = self.found.columns or ()
        if missing := [name for name in columns if name not in store.fields]:
            warn(
                f"{store.source.title} was converted before the columns {listing(missing)} "
                "were kept; pass overwrite=True to get them."
            )

    def _matches(self, old: Manifest, out: Path | Remote, built: Path | None = None) -> bool:
        """Whether the store `old` can be reused. Raises if it holds something else.

        `built` holds the new conversion, where only that can tell.
        """
        how, where = self.difference(old), out.url if isinstance(out, Remote) else out
        if not how and built and not reuse.same_contents(old, manifest.read(built)):
            if old.source.revision < REVISION and reuse.same_samples(
                out.fetch(old) if isinstance(out, Remote) else out, built
            ):
                warn(
                    f"{where} is reused. It has the same samples, but in the form of an earlier "
                    "version, which has been corrected since; pass overwrite=True to get that."
                )
            else:
                how = "of other samples"
        if how:
            can_update = not reuse.other_dataset(old, self.origin, self.options)
            advice = (
                f"{OR_ANEW}. update=True reads only what has changed" if can_update else OR_ANEW
            )
            raise StoreError(f"{where} holds a store {how}; {advice}.")
        return built is not None or self.found.files is not None


def _summarize(new: Manifest) -> None:
    counts = {"kept": new.length, **new.counts, "skipped": len(new.skipped)}
    told = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
    tell(f"Converted {reuse.title(new.source)}: {told}.")
    warn_of_skipped(new)


def warn_of_skipped(new: Manifest) -> None:
    if new.skipped:
        first = new.skipped[0]
        warn(
            f"{len(new.skipped):,} of {len(new.skipped) + new.length:,} samples cannot be read "
            f"and were skipped, such as {first.filename}: {first.reason}. See store.skipped."
        )


def writer_for(contents: Contents) -> type[writer.Writer]:
    if contents.video is None:
        return ImageWriter
    from dali_pipes.converters.writing.video_writer import VideoWriter  # needs PyAV

    return VideoWriter


def cache_path(origin: Origin, key: Sequence[object]) -> Path:
    name = "-".join(filter(None, [origin.name, origin.split, _digest(key)]))
    return cache_folder() / "stores" / name


def _digest(key: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:12]
