"""Existing WebDataset shards."""

import glob
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand

from dali_pipes.aliases import JsonObject
from dali_pipes.converters.columns import LOOK_AHEAD
from dali_pipes.converters.datasets.webdataset_samples import Members, SampleReader
from dali_pipes.converters.discovery import splits, trees
from dali_pipes.converters.discovery.classes import ClassMap, read_class_map
from dali_pipes.converters.formats import archives
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Request, Source, Span
from dali_pipes.errors import OptionError, SourceError, one_of


def webdataset(
    request: Request,
    *,
    class_map: ClassMap | None = None,
    leave_out: str | Iterable[str] = (),
    exif: str = "apply",
) -> Source:
    """Shards by folder, glob or brace pattern; labels, captions, JSON and further members."""
    shards = _shards(request)
    root = shards[0].parent
    labels = {} if class_map is None else read_class_map(class_map)
    one_of("exif", exif, ("apply", "ignore"))
    unwanted = sorted(map(str.lower, [leave_out] if isinstance(leave_out, str) else leave_out))

    def read(scratch: Path) -> Contents:
        remarks = Tally()
        groups = (group for shard in shards for group in _groups(shard, scratch, unwanted, remarks))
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

    reuse_key: JsonObject = {"class_map": labels, "exif": exif}
    if unwanted:
        reuse_key["leave_out"] = unwanted
    return Source(root, request.split, shards, read, reuse_key)


def _shards(request: Request) -> list[Path]:
    root = request.root
    if root is None:
        raise OptionError("webdataset needs root=: a folder, a shard, or a glob or brace pattern.")
    if root.is_dir():
        subfolder = splits.match(request.split, trees.subfolders(root)) if request.split else None
        if subfolder:
            return _found(trees.tar_files(root / subfolder), root / subfolder)
        shards = trees.tar_files(root)
    elif root.exists():
        shards = [root]
    else:
        shards = _matching(root)
    if request.split is None:
        return _found(shards, root)

    words = {shard: set(re.split(r"[-_.]", shard.name)) for shard in shards}
    named = set(filter(splits.is_split, set().union(*words.values())))
    split = splits.choose(request.split, named, root)
    return [shard for shard in shards if split in words[shard]]


def _matching(pattern: Path) -> list[Path]:
    """Each pattern that the braces give must match some shard."""
    try:
        patterns = list(braceexpand(str(pattern)))
    except UnbalancedBracesError:
        raise OptionError(f"The braces in {pattern} do not pair up.") from None
    shards = []
    for expanded in patterns:
        shards += _found([Path(path) for path in sorted(glob.glob(expanded))], expanded)
    return shards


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
            if key in latest:
                remarks.add(key, ["repeated key"])
            latest[key] = members
            groups.append((key, members))
    return iter(groups)
