"""Existing WebDataset shards."""

import glob
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from braceexpand import UnbalancedBracesError, braceexpand

from dali_pipes.converters.discovery import splits, trees
from dali_pipes.converters.discovery.classes import class_names, names_by_label, read_class_map
from dali_pipes.converters.formats import archives, text
from dali_pipes.converters.source import Contents, Request, Sample, Source, Span
from dali_pipes.converters.writing.images import is_image_name
from dali_pipes.errors import OptionError, SourceError, one_of
from dali_pipes.fields import Field, Size

Members = Mapping[str, Span | SourceError]


def webdataset(request: Request, *, class_map: Any = None, exif: str = "apply") -> Source:
    """Shards by folder, glob or brace pattern; labels from .cls or .json, captions from .txt."""
    shards = _shards(request)
    root = shards[0].parent
    labels = {} if class_map is None else read_class_map(class_map)
    one_of("exif", exif, ("apply", "ignore"))

    def read(scratch: Path) -> Contents:
        groups = (group for shard in shards for group in _groups(shard, scratch))
        head = list(itertools.islice(groups, 1))
        fields = {"label": Field("label", class_names(names_by_label(labels)))}
        if captions := bool(head) and "txt" in head[0][1]:
            fields["captions"] = Field("texts")
        samples = (_sample(*group, labels) for group in itertools.chain(head, groups))
        return Contents(
            fields,
            samples,
            exif=exif,
            target=["captions"] if captions and "cls" not in head[0][1] else ["label"],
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


def _sample(key: str, members: Members, labels: Mapping[str, int]) -> Sample:
    images = sorted((name for name in members if is_image_name(f".{name}")), key=len)
    if not images:
        return Sample(key, SourceError("it has no image"), {})
    return Sample(f"{key}.{images[0]}", members[images[0]], partial(_targets, key, members, labels))


def _targets(key: str, members: Members, labels: Mapping[str, int], size: Size) -> dict[str, Any]:
    def content(extension: str) -> bytes:
        if isinstance(member := members[extension], Exception):
            raise member
        return member.read()

    label: Any = None
    where = f"{key}.cls"
    if "cls" in members:
        label = text.decode(content("cls"), where).strip()
    elif "json" in members:
        record = text.parse_json(content("json"), where := f"{key}.json")
        label = record.get("label", record.get("cls")) if isinstance(record, dict) else None
    if isinstance(label, str) and label in labels:
        label = labels[label]
    caption = [text.decode(content("txt"), f"{key}.txt").strip()] if "txt" in members else []
    return {
        "label": text.integers([-1 if label is None else label], 1, where)[0],
        "captions": caption,
    }
