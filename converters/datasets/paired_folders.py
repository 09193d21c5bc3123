"""Folders whose files belong together by name."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from dali_pipes.aliases import StrPath
from dali_pipes.converters.columns import RESERVED
from dali_pipes.converters.discovery import splits, trees
from dali_pipes.converters.discovery.classes import normalized
from dali_pipes.converters.formats.names import is_raster_name
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Request, Sample, Source, Span
from dali_pipes.errors import OptionError, SourceError, listing, one_of, warn
from dali_pipes.fields import Field, kinds_given_as


def pairs(
    request: Request,
    *,
    target_root: StrPath | Mapping[str, StrPath] | None = None,
    suffix: str = "",
    target_suffix: str = "",
    exif: str = "apply",
) -> Source:
    """Images in one folder, and their target images, depth, flow or masks in another."""
    kinds = {name: kind for name, kind in request.fields.items() if name != "image"}
    roots = _roots(target_root, kinds)
    root = _split_of(request.existing_root(), request.split)
    roots = {name: _split_of(folder, request.split) for name, folder in roots.items()}
    fields = {
        name: Field(one_of(name, kinds.get(name, "image"), kinds_given_as("file")))
        for name in roots
    }
    unread: set[str] = set()
    images = _by_name(root, request.is_image, suffix, target_suffix, list(roots.values()), unread)
    targets: dict[str, dict[str, Span]] = {key: {} for key in images}
    reasons_to_skip: dict[str, str] = {}
    for name, folder in roots.items():
        partners = _by_name(folder, is_raster_name, target_suffix, suffix, [root], unread)
        _check_partners(images, root, partners, folder)
        for key in images:
            if key in partners:
                targets[key][name] = Span(partners[key])
            else:
                reasons_to_skip.setdefault(key, f"{folder} has no {name} for it")

    files = list(images.values())
    files += [span.path for spans in targets.values() for span in spans.values()]
    samples, left_out = [], []
    for key, file in images.items():
        name = os.path.relpath(file, root)
        if key in reasons_to_skip:
            left_out.append((name, reasons_to_skip[key]))
        else:
            samples.append(Sample(name, Span(file), targets[key]))
    contents = Contents(
        fields,
        samples,
        length=len(samples),
        exif=one_of("exif", exif, ("apply", "ignore")),
        target=list(fields),
        remarks=Tally.of_files(os.path.relpath(file, root) for file in sorted(unread - {*files})),
        left_out=left_out,
    )
    reuse_key = {
        "targets": {name: os.path.relpath(folder, root) for name, folder in roots.items()},
        "suffixes": [suffix, target_suffix],
        "exif": exif,
    }
    split = splits.canonical(request.split) if request.split else request.split
    return Source(root, split, files, lambda _: contents, reuse_key)


def _check_partners(
    images: Mapping[str, str], root: Path, partners: Mapping[str, str], folder: Path
) -> None:
    if not partners.keys() & images.keys():
        raise SourceError(
            f"No file in {root} ({listing(images, 2)}) has a partner in {folder} "
            f"({listing(partners, 2)}). Where the names end differently, pass suffix= or "
            "target_suffix=."
        )
    if spare := [file for key, file in partners.items() if key not in images]:
        warn(f"{len(spare):,} files have no image in {root}: {listing(spare, 3)}.")


def _roots(
    given: StrPath | Mapping[str, StrPath] | None, kinds: Mapping[str, str]
) -> dict[str, Path]:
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
        has_other_suffix = len(other_suffix) > len(suffix) and stem.endswith(other_suffix)
        is_of_other_side = root in others and (has_other_suffix or not stem.endswith(suffix))
        if is_of_other_side or file.startswith(below):
            continue
        key = stem.removesuffix(suffix)
        if found.setdefault(key, file) != file:
            raise SourceError(f"{found[key]} and {file} have one name; move one of them away.")
    return found
