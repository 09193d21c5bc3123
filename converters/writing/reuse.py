"""Whether a finished store holds what a conversion would write."""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dali_pipes.aliases import JsonObject
from dali_pipes.converters.source import Source
from dali_pipes.converters.writing.images import Settings
from dali_pipes.converters.writing.pixels import decode
from dali_pipes.errors import SourceError, listing
from dali_pipes.fields.regions import flat_table
from dali_pipes.store.manifest import Manifest, Origin
from dali_pipes.store.reader import StoreReader

#: How many of a source's files an excerpt reads, and how much of each at its start, middle and end.
_EXCERPT_FILES, _EXCERPT_BYTES = 64, 1 << 16
#: The options that say which samples and classes a source has, and so may change as it grows.
_OPTIONS_THAT_GROW = ("class_map", "classes", "folders", "labels", "max_pixels")
#: The columns that depend on how the samples are stored, rather than on what they are.
_OF_THE_FORM = re.compile(r"(image|filename)\.|.*\.(place|table\.\w+)\.npy$")


def difference(old: Manifest, found: Source, origin: Origin, options: JsonObject) -> str | None:
    """How the store differs, as the end of "holds a store ..."."""
    return other_dataset(old, origin, options) or _other_samples(old, found, origin, options)


def other_dataset(old: Manifest, origin: Origin, options: JsonObject) -> str | None:
    """How it differs in a way that no update can mend."""
    if (old.source.name, old.source.split) != (origin.name, origin.split):
        return f"of {title(old.source)}, not of {title(origin)}"
    chosen = [key for key in {**old.options, **options} if key not in _OPTIONS_THAT_GROW]
    return _other_option(old, options, chosen)


def _other_option(old: Manifest, options: JsonObject, keys: Sequence[str]) -> str | None:
    for key in keys:
        if old.options.get(key) != options.get(key):
            default = True if key == "copy" else None
            was, now = (repr(values.get(key, default))[:80] for values in (old.options, options))
            return f"made with {key}={was}, not {now}"
    return None


def _other_samples(old: Manifest, found: Source, origin: Origin, options: JsonObject) -> str | None:
    if option := _other_option(old, options, _OPTIONS_THAT_GROW):
        return option
    if old.source.fingerprint != origin.fingerprint:
        return "whose source files have changed since"
    if _earlier_excerpt(old.source, found) not in ("", origin.excerpt):
        return f"of other files with the same names, sizes and times, from {old.source.root}"
    for name, classes in found.classes.items():
        if not classes or name not in old.fields:
            continue
        stored = old.fields[name].classes
        # An update keeps the classes that have gone, and puts new ones last.
        fits = set(classes) <= set(stored) if old.updates else stored == tuple(classes)
        if not fits:
            return f"with the classes {listing(stored)}, not {listing(classes)}"
    return None


def _earlier_excerpt(old: Origin, found: Source) -> str:
    """The first release recorded none, but the source that it read may still be there."""
    if old.excerpt or not (found.root and found.files and old.root != str(found.root)):
        return old.excerpt
    files = [os.path.join(old.root, os.path.relpath(path, found.root)) for path in found.files]
    return excerpt(files) if all(map(os.path.exists, files)) else ""


def excerpt(files: Sequence[str | Path]) -> str:
    """A digest of bytes from all over these files."""
    digest = hashlib.sha256()
    spread = np.linspace(0, len(files) - 1, min(len(files), _EXCERPT_FILES)).round()
    for index in np.unique(spread):
        path = files[int(index)]
        if not os.path.isfile(path):
            continue
        with suppress(OSError), open(path, "rb") as file:
            last = max(os.path.getsize(path) - _EXCERPT_BYTES, 0)
            for start in sorted({0, last // 2, last}):
                digest.update(os.pread(file.fileno(), _EXCERPT_BYTES, start))
    return digest.hexdigest()[:16] if files else ""


def same_contents(old: Manifest, new: Manifest) -> bool:
    def same(name: str) -> bool:  # earlier versions took any whole number for a label
        kinds = old.fields[name].kind, new.fields[name].kind
        return old.fields[name] == new.fields[name] or kinds == ("label", "array")

    has_same_files = old.identity == new.identity and old.images == new.images
    if has_same_files and old.fields.keys() == new.fields.keys():
        return all(map(same, old.fields))
    return is_part_of(old, new)


def is_part_of(old: Manifest, new: Manifest) -> bool:
    """Whether `old` holds the same samples, from a version that left their further columns out."""
    return (
        new.source.all_columns
        and not old.source.all_columns
        and all(new.fields.get(name) == field for name, field in old.fields.items())
        and all(new.files.get(name) == checksum for name, checksum in old.files.items())
    )


def same_samples(old_folder: Path, new_folder: Path) -> bool:
    """Whether two stores of images have the same pixels and targets, in whatever form."""
    old, new = StoreReader(old_folder), StoreReader(new_folder)
    if _outline(old.manifest) != _outline(new.manifest) or new.images.is_video:
        return False
    for name, field in old.fields.items():
        if field.classes and field.classes != new.fields[name].classes:
            return False

    files = new.manifest.files
    stems = {name.removesuffix(".place.npy") for name in files if name.endswith(".place.npy")}
    stems.add("image")
    tables = [
        name.removesuffix(".values.npy") for name in files if name.endswith(".table.values.npy")
    ]
    return all(_same_row(old, new, row, stems, tables) for row in range(len(new)))


def _same_row(
    old: StoreReader, new: StoreReader, row: int, stems: set[str], tables: list[str]
) -> bool:
    """`stems` name the fields that are pictures, and `tables` the columns of masks' tables."""
    rows = np.array([row])
    for stem in stems:
        if not _same_picture(old.read_files(stem, rows)[0], new.read_files(stem, rows)[0]):
            return False
    return all(
        np.array_equal(flat_table(old.read_row(name, row)), flat_table(new.read_row(name, row)))
        for name in tables
    )


def _outline(store: Manifest) -> tuple[object, ...]:
    columns = (name for name in store.files if name.endswith(".npy"))
    values = {name: store.files[name] for name in columns if not _OF_THE_FORM.match(name)}
    return store.length, store.images.smallest, store.images.largest, list(store.fields), values


def _same_picture(one: np.ndarray, other: np.ndarray) -> bool:
    if np.array_equal(one, other):
        return True
    try:
        first, second = (decode(file.tobytes()) for file in (one, other))
    except (OSError, SourceError):
        return False
    if first.mode != second.mode:
        first, second = first.convert("RGB"), second.convert("RGB")
    return np.array_equal(np.asarray(first), np.asarray(second))


def title(origin: Origin) -> str:
    return f"{origin.name} ({origin.split})" if origin.split else origin.name


def fingerprint(found: Source) -> str:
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


def image_settings_of(manifest: Manifest) -> Settings:
    """How a store's images were prepared.

    A manifest has `alpha` only where that was given. The default depends on the source.
    """
    options, name = manifest.options, manifest.source.name
    is_image_folder = "labels" in options
    drops_alpha = is_image_folder or name in ("CocoCaptions", "CocoDetection", "ImageDataset")
    return Settings(
        options.get("short_side"),
        options.get("encoding", "auto"),
        options.get("quality"),
        exif=options.get("exif", "ignore"),
        alpha=options.get("alpha", "drop" if drops_alpha else "white"),
    )
