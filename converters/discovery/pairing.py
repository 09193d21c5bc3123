"""Images that each have an annotation file of their own name, as labelling tools export them."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from dali_pipes.converters.discovery import splits, trees
from dali_pipes.converters.discovery.class_folders import IMAGE_FOLDERS, MASK_FOLDERS
from dali_pipes.converters.discovery.spelling import folded
from dali_pipes.converters.formats.names import is_image_name
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Request
from dali_pipes.errors import SourceError

_CONTAINERS = {*IMAGE_FOLDERS, *MASK_FOLDERS, "xml", "xmls", "json", "jsons"}


class Paired(NamedTuple):
    """`pairs` holds each annotation of the split with its image, if that is there."""

    root: Path
    split: str
    pairs: list[tuple[Path | None, Path]]
    #: The annotations of every split, from which all take their classes.
    everywhere: list[Path]
    remarks: Tally


def paired(request: Request, suffix: str) -> Paired:
    """Annotations lie beside their images, or in a folder such as `annotations` beside `images`."""
    root, wanted = request.existing_root(), request.split
    if not root.is_dir():
        raise SourceError(f"{root} is a file; {request.name} takes the folder that holds it.")
    siblings: list[Path] = []
    if splits.is_split(root.name):
        siblings = [root.parent / n for n in trees.subfolders(root.parent) if splits.is_split(n)]
    tree = trees.walk(root, lambda name: name.lower().endswith(suffix))
    if not tree.entries:
        raise SourceError(f"{root} holds no {suffix} files, which {request.name} needs.")
    everywhere = [root / entry.name for entry in tree.entries]
    for folder in set(siblings) - {root}:
        entries = trees.walk(folder, lambda name: name.lower().endswith(suffix)).entries
        everywhere += [folder / entry.name for entry in entries]
    names = [entry.name for entry in tree.entries]
    split, belongs = chosen_split(names, wanted, root)
    others = [entry.name for entry in tree.others if belongs(entry.name)]
    images = by_key(root, filter(is_image_name, others))
    pairs = [(images.pop(key_of(name), None), root / name) for name in names if belongs(name)]
    unused = (str(path.relative_to(root)) for path in images.values())
    remarks = Tally.of_files(unused, f"without a {suffix} file")
    keys = set(map(key_of, names))
    for name in others:  # what lies at the top, and has a name of its own, is about the dataset
        if not is_image_name(name) and ("/" in name or key_of(name) in keys):
            remarks.add(name, Tally.of_files([name]).counts)
    return Paired(root, split, pairs, everywhere, remarks)


def chosen_split(
    names: Iterable[str], wanted: str | None, root: Path
) -> tuple[str, Callable[[str], bool]]:
    """The split, and whether a path belongs to it. Any folder on the way may name the split."""

    def split_of(name: str) -> str | None:
        folders = [folder for folder in name.split("/")[:-1] if splits.is_split(folder)]
        return splits.canonical(folders[0]) if folders else None

    default = splits.canonical(root.name) if splits.is_split(root.name) else "train"
    split = splits.choose(wanted or default, {split_of(name) or default for name in names}, root)
    return split, lambda name: (split_of(name) or default) == split


def key_of(name: str) -> str:
    """What an image and its annotation have in common."""
    *folders, file = folded(name).split("/")
    return "/".join([*(f for f in folders if f not in _CONTAINERS), os.path.splitext(file)[0]])


def by_key(root: Path, names: Iterable[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name in names:
        first = found.setdefault(key_of(name), root / name)
        if first != root / name:
            raise SourceError(f"{first} and {root / name} have one name; move one of them away.")
    return found
