"""`convert`: find a source, then reuse or write its store."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from dali_pipes.converters import catalog, registry, staging, writer
from dali_pipes.converters.datasets import videos
from dali_pipes.converters.downloads import cache_folder
from dali_pipes.converters.image_writer import ImageWriter
from dali_pipes.converters.images import Settings
from dali_pipes.converters.objects.pairs import from_object
from dali_pipes.converters.objects.videos import from_video_object, is_video
from dali_pipes.converters.source import Contents, Request, Source
from dali_pipes.errors import OptionError, SourceError, StoreError, one_of, warn, whole_number
from dali_pipes.store import manifest
from dali_pipes.store.manifest import Manifest, Origin
from dali_pipes.store.reader import Store

AnyPath = str | os.PathLike[str]


def convert(
    source: Any,
    root: AnyPath | None = None,
    out: AnyPath | None = None,
    *,
    split: str | None = None,
    download: bool = False,
    on_error: str = "skip",
    short_side: int | None = None,
    encoding: str = "auto",
    workers: int | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Store:
    """Convert a dataset into a store, or reuse the store that an earlier call made.

    Args:
        source: A catalog name, or a map-style or iterable dataset of `(image, target)`.
        root: The folder that torchvision's class takes, or the one that holds the files.
        out: The store's folder. By default it lies in the user's cache.
        split: Any letter case; `val`, `valid` and `validation` mean the same.
        download: Fetch missing files, with checksums.
        on_error: `"skip"` lists unreadable samples in `store.skipped`; `"raise"` stops.
        short_side: Shrink larger images to this shorter side.
        encoding: `"auto"`, `"jpeg"` or `"raw"`.
        workers: How many images are decoded at once. By default, one for each core.
        executor: Decodes in place of this machine's own workers.
        overwrite: Convert even if `out` holds a store, and then replace it.
        **options: The dataset's own options, such as `variant` or `class_map`.
    """
    settings = Settings(
        None if short_side is None else whole_number("short_side", short_side),
        one_of("encoding", encoding, ("auto", "jpeg", "raw")),
    )
    job = writer.Job(
        settings,
        one_of("on_error", on_error, ("skip", "raise")),
        None if workers is None else whole_number("workers", workers, 0) or 1,
        executor,
    )
    if split is not None and not isinstance(split, str):
        raise OptionError(f"split is {split!r}; use a name such as 'train'.")
    try:
        name, found = _find(source, _absolute(root), split, download, options)
        chosen = {"short_side": settings.short_side, "encoding": encoding, **found.facts}
        origin = Origin(name, found.split, str(found.root or ""), _fingerprint(found))
        return _store(found, origin, json.loads(json.dumps(chosen)), _absolute(out), job, overwrite)
    except OSError as error:
        where = error.filename or out or cache_folder()
        raise SourceError(f"Conversion stopped at {where}: {error.strerror or error}.") from error


def _find(
    source: Any, root: Path | None, split: str | None, download: bool, options: dict[str, Any]
) -> tuple[str, Source]:
    if isinstance(source, str | os.PathLike):
        name = catalog.lookup(os.fspath(source))
        converter = catalog.CATALOG[name]
        catalog.check_options(name, converter, options)
        return name, converter(Request(name, root, split, download), **options)
    name = type(source).__name__
    if root is not None or split is not None or download:
        raise OptionError(
            f"root=, split= and download= do not apply to a {name} object, which has its own "
            "files; name the store's folder with out=."
        )
    if is_video(source):
        catalog.check_options(name, videos.settings, options)
        return name, from_video_object(source, **options)
    catalog.check_options(name, from_object, options)
    return name, registry.source_of(source, **options)


def _store(
    found: Source,
    origin: Origin,
    options: dict[str, Any],
    out: Path | None,
    job: writer.Job,
    overwrite: bool,
) -> Store:
    known = found.files is not None
    place = out or _default_place(origin, [origin.root, options])
    if found.root is not None and found.root.is_relative_to(place):
        raise StoreError(f"out= ({place}) contains the source {found.root}; choose another.")

    def reusable(difference: Callable[[Manifest], str | None]) -> bool:
        if not staging.holds_store(place) or overwrite:
            return False
        if how := difference(manifest.read(place)):
            raise StoreError(
                f"{place} holds a store {how}; pass overwrite=True to replace it, or choose "
                "another out=."
            )
        return True

    def by_source(old: Manifest) -> str | None:
        return _difference(old, origin, options)

    # Checked before the lock, so that a finished store also opens on a read-only disk.
    if reusable(by_source) and known:
        return _reuse(place, job)
    with staging.workspace(place) as workspace:
        if known and reusable(by_source):  # another process converted while this one waited
            return _reuse(place, job)
        built = workspace / "store"
        built.mkdir()
        contents = found.read(workspace)
        new = _writer_for(contents).write(built, contents, job, origin, options)
        if not known and out is None:
            place = _default_place(origin, [options, new.identity, repr(new.fields)])
        if not reusable(lambda old: None if _same_contents(old, new) else "of other samples"):
            staging.publish(built, place)
    if new.skipped:
        first = new.skipped[0]
        warn(
            f"{len(new.skipped):,} of {len(new.skipped) + new.length:,} samples cannot be read "
            f"and were skipped, such as {first.filename}: {first.reason}. See store.skipped."
        )
    return Store(place)


def _writer_for(contents: Contents) -> type[writer.Writer]:
    if contents.video is None:
        return ImageWriter
    from dali_pipes.converters.video.writer import VideoWriter  # needs PyAV

    return VideoWriter


def _reuse(place: Path, job: writer.Job) -> Store:
    store = Store(place)
    if store.skipped and job.on_error == "raise":
        first = store.skipped[0]
        raise SourceError(f"{first.filename} cannot be read: {first.reason}.")
    return store


def _difference(old: Manifest, origin: Origin, options: dict[str, Any]) -> str | None:
    if (old.source.name, old.source.split) != (origin.name, origin.split):
        return f"of {_title(old.source)}, not of {_title(origin)}"
    for key in {**old.options, **options}:
        if old.options.get(key) != options.get(key):
            was, now = (repr(values.get(key))[:80] for values in (old.options, options))
            return f"made with {key}={was}, not {now}"
    if old.source.fingerprint != origin.fingerprint:
        return "whose source files have changed since"
    return None


def _same_contents(old: Manifest, new: Manifest) -> bool:
    return (old.identity, old.fields, old.images) == (new.identity, new.fields, new.images)


def _title(origin: Origin) -> str:
    return f"{origin.name} ({origin.split})" if origin.split else origin.name


def _fingerprint(found: Source) -> str:
    """A digest of each source file's name, size and modification time."""
    if found.files is None:
        return ""
    digest = hashlib.sha256()
    prefix = os.path.join(found.root, "") if found.root else ""
    for path in found.files:
        try:
            status = os.stat(path)
            state = (status.st_size, status.st_mtime_ns)
        except OSError:  # such as a dangling link, which conversion reports
            state = (-1, -1)
        digest.update(b"%s\0%d\0%d\0" % (os.fsencode(str(path).removeprefix(prefix)), *state))
    return digest.hexdigest()


def _default_place(origin: Origin, key: list[Any]) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:12]
    return cache_folder() / "stores" / "-".join(filter(None, [origin.name, origin.split, digest]))


def _absolute(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(os.path.abspath(os.path.expanduser(path)))
