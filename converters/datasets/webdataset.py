"""Existing WebDataset shards."""

import glob
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from braceexpand import UnbalancedBracesError, braceexpand

from dali_pipes.converters.columns import LOOK_AHEAD
from dali_pipes.converters.datasets.webdataset_samples import Members, SampleReader
from dali_pipes.converters.discovery import splits, trees
from dali_pipes.converters.discovery.classes import read_class_map
from dali_pipes.converters.formats import archives
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Request, Source, Span
from dali_pipes.errors import OptionError, SourceError, one_of


def webdataset(
    request: Request, *, class_map: Any = None, leave_out: Any = (), exif: str = "apply"
) -> Source:
    """Shards by folder, glob or brace pattern; labels, captions, JSON and further members."""
    shards = _shards(request)
    root = shards[0].parent
    labels = {} if class_map is None else read_class_map(class_map)
    one_of("exif", exif, ("apply", "ignore"))
    unwanted = sorted(map(str.lower, [leave_out] if isinstance(leave_out, str) else leave_out))

    def read(scratch: Path) -> Contents:
        remarks = Tally()
        groups = (own for shard in shards for own in _groups(shard, scratch, unwanted, remarks))
        head = list(itertools.islice(groups, LOOK_AHEAD))
        reader = SampleReader.like(head, request, labels)
        return Contents(
            reader.fields,
            reader.samples(itertools.chain(head, groups), remarks),
            exif=exif,
            target=reader.default_target(head[0][1] if head else {}),
            records=reader.records(head),
            remarks=remarks,
        )

    reuse_key = {"class_map": labels, "exif": exif, **({"leave_out": unwanted} if unwanted else {})}
    return Source(root, request.split, shards, read, reuse_key)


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
    named = {word for own in words.values() for word in own if splits.is_split(word)}
    split = splits.choose(request.split, named, root)
    return [shard for shard in shards if split in words[shard]]


def _found(shards: list[Path], where: object) -> list[Path]:
    if not shards:
        raise SourceError(f"There is no shard at {where}.")
    return shards


def _groups(
    shard: Path, scratch: Path, unwanted: Collection[str], remarks: Tally
) -> Iterator[tuple[str, Members]]:
    """A sample's members share their name up to its first dot, and need not be neighbours.

    Neighbours with a member that their key has had before are a sample of their own.
    """
    runs: list[tuple[str, dict[str, Span | SourceError]]] = []
    for parts, content in archives.index(shard, scratch, lambda name: "." in name):
        stem, _, member = parts[-1].partition(".")
        key, member = "/".join((shard.name, *parts[:-1], stem)), member.lower()
        if not member:
            remarks.add(key, ["members without an extension"])
        elif member not in unwanted:
            if not runs or runs[-1][0] != key or member in runs[-1][1]:
                runs.append((key, {}))
            runs[-1][1][member] = content
    groups = []
    latest: dict[str, dict[str, Span | SourceError]] = {}
    for key, members in runs:
        if key in latest and members.keys().isdisjoint(latest[key]):
            latest[key].update(members)
        else:
            remarks.add(key, ["repeated key"] * (key in latest))
            latest[key] = members
            groups.append((key, members))
    return iter(groups)
