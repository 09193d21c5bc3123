"""Folders whose files belong together by name."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dali_pipes.converters.columns import FILE_KINDS, RESERVED
from dali_pipes.converters.discovery import splits, trees
from dali_pipes.converters.discovery.classes import normalized
from dali_pipes.converters.formats.names import is_raster_name
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Request, Sample, Source, Span
from dali_pipes.errors import OptionError, SourceError, listing, one_of, warn
from dali_pipes.fields import Field


def pairs(
    request: Request,
    *,
    target_root: Any = None,
    suffix: str = "",
    target_suffix: str = "",
    exif: str = "apply",
) -> Source:
    """Images in one folder, and their target images, depth, flow or masks in another."""
    kinds = {name: kind for name, kind in request.fields.items() if name != "image"}
    roots = _roots(target_root, kinds)
    root = _split_of(request.existing_root(), request.split)
    roots = {name: _split_of(folder, request.split) for name, folder in roots.items()}
    fields = {name: Field(one_of(name, kinds.get(name, "image"), FILE_KINDS)) for name in roots}
    unread: set[str] = set()
    images = _by_name(root, request.is_image, suffix, target_suffix, list(roots.values()), unread)
    targets: dict[str, dict[str, Any]] = {key: {} for key in images}
    for name, folder in roots.items():
        own = _by_name(folder, is_raster_name, target_suffix, suffix, [root], unread)
        if not own.keys() & images.keys():
            raise SourceError(
                f"No file in {root} ({listing(images, 2)}) has a partner in {folder} "
                f"({listing(own, 2)}). Where the names end differently, pass suffix= or "
                "target_suffix=."
            )
        if spare := [file for key, file in own.items() if key not in images]:
            warn(f"{len(spare):,} files have no image in {root}: {listing(spare, 3)}.")
        for key, values in targets.items():
            absent = SourceError(f"{folder} has no {name} for it")
            values[name] = Span(own[key]) if key in own else absent
    files = [*images.values()]
    files += [v.path for values in targets.values() for v in values.values() if isinstance(v, Span)]
    whole = {key: all(isinstance(v, Span) for v in own.values()) for key, own in targets.items()}
    samples = [
        Sample(os.path.relpath(file, root), Span(file), targets[key])
        for key, file in images.items()
        if whole[key]
    ]
    contents = Contents(
        fields,
        samples,
        length=len(samples),
        exif=one_of("exif", exif, ("apply", "ignore")),
        target=list(fields),
        remarks=Tally.of_files(os.path.relpath(file, root) for file in sorted(unread - {*files})),
        left_out=[
            (os.path.relpath(images[key], root), str(error))
            for key, own in targets.items()
            for error in [v for v in own.values() if isinstance(v, SourceError)][:1]
        ],
    )
    reuse_key = {
        "targets": {name: os.path.relpath(folder, root) for name, folder in roots.items()},
        "suffixes": [suffix, target_suffix],
        "exif": exif,
    }
    split = request.split and splits.canonical(request.split)
    return Source(root, split, files, lambda _: contents, reuse_key)


def _roots(given: Any, kinds: Mapping[str, str]) -> dict[str, Path]:
    if not given or not (isinstance(given, Mapping) or len(kinds) <= 1):
        raise OptionError(
            "pairs needs target_root=: the folder of the targets or, for several fields, a dict "
            "with a folder under each one's name."
        )
    named = given if isinstance(given, Mapping) else {next(iter(kinds), "target"): given}
    if taken := named.keys() & set(RESERVED):
        raise OptionError(f"Every store has its own {min(taken)!r}; rename it in target_root.")
    return {name: Path(os.path.abspath(os.path.expanduser(path))) for name, path in named.items()}


def _split_of(folder: Path, split: str | None) -> Path:
    if not folder.is_dir():
        raise SourceError(f"{folder} is not a folder; pairs takes a folder for each side.")
    return folder / splits.choose(split, trees.subfolders(folder), folder) if split else folder


def _by_name(
    root: Path,
    wanted: Callable[[str], bool],
    suffix: str,
    other_suffix: str,
    others: list[Path],
    unread: set[str],
) -> dict[str, str]:
    """The files by their paths without the extension and the suffix.

    The other side's files are left out, where they lie in this folder or below it. `unread` gets
    the files of other types.
    """
    below = tuple(f"{other}/" for other in others if other != root and other.is_relative_to(root))
    found: dict[str, str] = {}
    tree = trees.walk(root, wanted)
    unread.update(os.path.join(root, entry.name) for entry in tree.others)
    for entry in tree.entries:
        file, stem = os.path.join(root, entry.name), normalized(os.path.splitext(entry.name)[0])
        theirs = len(other_suffix) > len(suffix) and stem.endswith(other_suffix)
        if file.startswith(below) or (root in others and (theirs or not stem.endswith(suffix))):
            continue
        if found.setdefault(key := stem.removesuffix(suffix), file) != file:
            raise SourceError(f"{found[key]} and {file} have one name; move one of them away.")
    return found
