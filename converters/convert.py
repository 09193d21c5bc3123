"""`convert`: checking its arguments, and finding the source."""

import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from dali_pipes.aliases import JsonObject, Keywords, StrPath
from dali_pipes.cache import cache_folder
from dali_pipes.converters import catalog, limits, registry
from dali_pipes.converters.adapters.hugging_face import from_hugging_face, is_hugging_face
from dali_pipes.converters.adapters.pairs import from_object
from dali_pipes.converters.adapters.videos import from_video_object, is_video
from dali_pipes.converters.columns import checked_kinds
from dali_pipes.converters.datasets import videos
from dali_pipes.converters.source import Contents, Request, Source
from dali_pipes.converters.writing import writer
from dali_pipes.converters.writing.destinations import Conversion
from dali_pipes.converters.writing.images import Settings
from dali_pipes.converters.writing.reuse import excerpt, fingerprint
from dali_pipes.converters.writing.update_destinations import updated
from dali_pipes.errors import (
    OptionError,
    SourceError,
    listing,
    one_of,
    whole_number,
    without_pillow_warnings,
)
from dali_pipes.store import Store
from dali_pipes.store.manifest import REVISION, Origin
from dali_pipes.store.remote import Remote, is_url
from dali_pipes.store.store import SHARD_SIZE, location_of

_Value = TypeVar("_Value")


def convert(
    source: object,
    root: StrPath | None = None,
    out: StrPath | None = None,
    *,
    split: str | None = None,
    fields: Mapping[str, str] | None = None,
    download: bool = False,
    on_error: str = "skip",
    short_side: int | None = None,
    encoding: str = "auto",
    quality: int | None = None,
    alpha: str | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
    copy: bool = True,
    update: bool = False,
    max_pixels: int | None = None,
    shard_size: int = SHARD_SIZE,
    storage_options: Mapping[str, Any] | None = None,
    **options: object,
) -> Store:
    """Convert a dataset into a store, or reuse the store that an earlier call made.

    Args:
        source: A catalog name, a map-style or iterable dataset, or a list of paths.
        root: The folder that torchvision's class takes, or the one that holds the files.
        out: The store's folder, or an fsspec URL. By default it lies in the user's cache.
        split: Any letter case; `val`, `valid` and `validation` mean the same.
        fields: The kinds of columns whose values leave doubt, by name: `"label"`, `"array"`,
            `"text"`, `"image"`, `"mask"`, `"dense"`, `"flow"` or `"bands"`. `{"image": "dense"}`
            keeps the main image's depth and channels.
        download: Fetch missing files, with checksums.
        on_error: `"skip"` lists unreadable samples in `store.skipped`; `"raise"` stops.
        short_side: Shrink larger images to this shorter side.
        encoding: `"auto"`, `"jpeg"` or `"raw"`.
        quality: Of the store's JPEGs and video frames. Source JPEGs are then compressed anew,
            where that makes them smaller, and so faster to decode.
        alpha: `"white"` lays transparent images on white, and `"drop"` ignores their alpha. The
            default is `"white"`, except for torchvision's dataset objects, which drop it.
        workers: How many images are decoded at once. By default, one for each core.
        executor: Decodes in place of this machine's own workers, and writes the shards.
        overwrite: Convert even if `out` holds a store, and then replace it.
        copy: False leaves the images in their files, or in an uncompressed tar, and reads them
            from there. Only those that must be repaired or changed are stored.
        update: Bring the store at `out` up to date, and read only new and changed files. Classes
            keep their numbers, and new ones come last.
        max_pixels: The most in one image, for files that you trust. By default 175 million.
        shard_size: In bytes. A conversion that stops goes on from its last finished shard.
        storage_options: For fsspec, where `out` is a URL.
        **options: The dataset's own options, such as `variant` or `class_map`.

    Examples:
        >>> store = dp.convert("folder", "data/photos", "stores/photos", short_side=256)
    """
    fields = _unless_converter_takes("fields", fields, None, source, options)
    copy = _unless_converter_takes("copy", copy, True, source, options)
    update = _unless_converter_takes("update", update, False, source, options)
    max_pixels = _unless_converter_takes("max_pixels", max_pixels, None, source, options)
    max_pixels = None if max_pixels is None else whole_number("max_pixels", max_pixels)
    if update and overwrite:
        raise OptionError("update keeps what overwrite replaces; drop one.")
    if not copy and is_url(out):
        raise OptionError("copy=False reads this machine's files, so out= must be a folder.")
    kinds = checked_kinds(fields)
    settings = _settings(short_side, encoding, quality, alpha, is_dense="image" in kinds)
    settings = replace(settings, in_place=not copy)
    job = writer.Job(
        settings,
        one_of("on_error", on_error, ("skip", "raise")),
        None if workers is None else max(whole_number("workers", workers, 0), 1),
        executor,
        whole_number("shard_size", shard_size),
        may_be_array=bool(copy),
    )
    if split is not None and not isinstance(split, str):
        raise OptionError(f"split is {split!r}; use a name such as 'train'.")
    try:
        with limits.pixel_limit(max_pixels):
            name, found = _find(source, _absolute(root), split, download, kinds, options)
        found = replace(found, read=partial(_checked_contents, name, found.read, kinds))
        common: JsonObject = {"short_side": settings.short_side, "encoding": encoding}
        optional = {
            "quality": settings.quality,
            "alpha": alpha,
            "fields": kinds,
            "max_pixels": max_pixels,
        }
        common |= {option: value for option, value in optional.items() if value}
        if not copy:
            common["copy"] = False
        destination = None if out is None else location_of(out, storage_options)
        with without_pillow_warnings(), limits.pixel_limit(max_pixels):
            conversion = _conversion(name, found, common, job, overwrite)
            if update and (store := updated(conversion, destination)):
                return store
            return _converted(conversion, name, common, destination)
    except OSError as error:
        where = error.filename or out
        if not where:
            where = cache_folder()
        raise SourceError(
            f"Conversion stopped at {where}: {error.strerror or error}. Once that is mended, the "
            "same command goes on from any finished shards."
        ) from error


def _converted(
    conversion: Conversion, name: str, common: JsonObject, destination: Path | Remote | None
) -> Store:
    """The store, or else one that an earlier version has made of this source by its own reading."""
    earlier = conversion.found.earlier
    if earlier and not (conversion.overwrite or conversion.is_done_at(destination)):
        as_it_was = replace(earlier.source, classes={})
        before = _conversion(name, as_it_was, common, conversion.job, overwrite=False)
        if store := before.earlier_store(destination, earlier.fault):
            return store
    return conversion.at(destination)


def _settings(
    short_side: int | None, encoding: str, quality: int | None, alpha: str | None, is_dense: bool
) -> Settings:
    """How images are stored, from `convert`'s arguments."""
    if is_dense and (quality or encoding != "auto"):
        raise OptionError("A dense image is stored as it is, so it takes no encoding or quality.")
    settings = Settings(
        None if short_side is None else whole_number("short_side", short_side),
        one_of("encoding", encoding, ("auto", "jpeg", "raw")),
        None if quality is None else whole_number("quality", quality),
        dense=is_dense,
        alpha=one_of("alpha", alpha, (None, "white", "drop")),
    )
    if settings.quality and settings.quality > 100:
        raise OptionError(f"quality is {quality}; it must be at most 100.")
    if settings.quality and encoding == "raw":
        raise OptionError("encoding='raw' does not compress, so it takes no quality; drop one.")
    return settings


def _conversion(
    name: str, found: Source, options: JsonObject, job: writer.Job, overwrite: bool
) -> Conversion:
    all_columns = found.files is None and found.columns is not None
    origin = Origin(
        name,
        found.split,
        str(found.root or ""),
        fingerprint(found),
        found.label_column,
        all_columns,
        excerpt(found.files or ()),
        REVISION,
    )
    options = json.loads(json.dumps({**options, **found.reuse_key}))
    return Conversion(found, origin, options, job, overwrite)


def _find(
    source: object,
    root: Path | None,
    split: str | None,
    download: bool,
    kinds: dict[str, str],
    options: Keywords,
) -> tuple[str, Source]:
    if isinstance(source, str | os.PathLike):
        name = catalog.lookup(os.fspath(source))
        converter = catalog.CATALOG[name]
        catalog.check_options(name, converter, options)
        return name, converter(Request(name, root, split, download, kinds), **options)
    name = type(source).__name__
    if is_hugging_face(source) and root is None and not download:
        catalog.check_options(name, from_hugging_face, options)
        return name, from_hugging_face(source, split, kinds, **options)
    if root is not None or split is not None or download:
        raise OptionError(
            f"root=, split= and download= do not apply to a {name} object, which has its own "
            "files; name the store's folder with out=."
        )
    if is_video(source):
        catalog.check_options(name, videos.settings, options)
        return name, from_video_object(source, **options)
    catalog.check_options(name, from_object, options)
    return name, registry.source_of(source, kinds, **options)


def _unless_converter_takes(
    name: str, value: _Value, default: _Value, source: object, options: Keywords
) -> _Value:
    """A registered converter keeps an option that has the name of one of ours, in `options`."""
    if value is default or not isinstance(source, str):
        return value
    if name not in catalog.defaults(catalog.CATALOG[catalog.lookup(source)]):
        return value
    options[name] = value
    return default


def _checked_contents(
    name: str, read: Callable[[Path], Contents], kinds: dict[str, str], scratch: Path
) -> Contents:
    """A source's contents, if they have each field that the user has named, with its kind."""
    contents = read(scratch)
    found: dict[str, str | None] = {key: field.kind for key, field in contents.fields.items()}
    found.update(contents.records or {})
    if not contents.video:
        found["image"] = kinds.get("image")
    for key, kind in kinds.items():
        if key not in found:
            raise OptionError(f"fields names {key!r}, but {name} has {listing(found, 100)}.")
        if found[key] != kind:
            raise OptionError(f"fields calls {key!r} {kind}, but {name} gives it as {found[key]}.")
    return contents


def _absolute(path: StrPath | None) -> Path | None:
    return None if path is None else Path(os.path.abspath(os.path.expanduser(path)))
