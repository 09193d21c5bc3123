"""Existing WebDataset shards."""

import glob
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from braceexpand import UnbalancedBracesError, braceexpand

from dali_pipes.converters.columns import LOOK_AHEAD
from dali_pipes.converters.datasets.webdataset_samples import Members, SampleReader
from dali_pipes.converters.discovery import splits, trees
from dali_pipes.converters.discovery.classes import read_class_map
from dali_pipes.converters.formats import archives
from dali_pipes.converters.source import Contents, Request, Source, Span
from dali_pipes.errors import OptionError, SourceError, one_of


def webdataset(request: Request, *, class_map: Any = None, exif: str = "apply") -> Source:
    """Shards by folder, glob or brace pattern; labels, captions, JSON and further members."""
    shards = _shards(request)
    root = shards[0].parent
    labels = {} if class_map is None else read_class_map(class_map)
    one_of("exif", exif, ("apply", "ignore"))

    def read(scratch: Path) -> Contents:
        groups = (group for shard in shards for group in _groups(shard, scratch))
        head = list(itertools.islice(groups, LOOK_AHEAD))
        reader = SampleReader.like(head, request, labels)
        return Contents(
            reader.fields,
            reader.samples(itertools.chain(head, groups), root),
            exif=exif,
            target=reader.default_target(head[0][1] if head else {}),
            records=reader.records(head),
        )

    return Source(root, request.split, shards, read, {"class_map": labels, "exif": exif})


def _shards(request: Request) -> list[Path]:
    if (root := request.root) is None:
        raise OptionError("webdataset needs root=: a folder, a shard, or a glob or brace pattern.")
    if (
        root.is_dir()
        and request.split
        and (name := splits.match(request.split, trees.subfolders(root)))
    ):
        return _found(trees.tar_files(root / name), root / name)
    try:
        patterns = [] if root.exists() else list(braceexpand(str(root)))
    except UnbalancedBracesError:
        raise OptionError(f"The braces in {root} do not pair up.") from None
    shards = trees.tar_files(root) if root.is_dir() else [root] * root.exists()
    for pattern in patterns:
        shards += _found([Path(path) for path in sorted(glob.glob(pattern))], pattern)
    if request.split is None:
        return _found(shards, root)
    words = {
        shard: set(shard.name.replace("_", "-").replace(".", "-").split("-")) for shard in shards
    }
    named = {
        word
        for own in words.values()
        for word in own
        if splits.canonical(word) in ("train", "val", "test")
    }
    split = splits.choose(request.split, named, root)
    return [shard for shard in shards if split in words[shard]]


def _found(shards: list[Path], where: object) -> list[Path]:
    if not shards:
        raise SourceError(f"There is no shard at {where}.")
    return shards


def _groups(shard: Path, scratch: Path) -> Iterator[tuple[str, Members]]:
    """A sample's members share their name up to its first dot, and need not be neighbours."""
    groups: dict[str, dict[str, Span | SourceError]] = {}
    for parts, content in archives.index(shard, scratch, lambda name: "." in name):
        key, _, extension = parts[-1].partition(".")
        groups.setdefault("/".join((shard.name, *parts[:-1], key)), {})[extension.lower()] = content
    return iter(groups.items())
