"""Listing the images below a folder or inside tar archives, each with its class folder."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dali_pipes.converters.discovery import splits
from dali_pipes.converters.discovery.classes import normalized
from dali_pipes.converters.formats import archives
from dali_pipes.converters.formats.archives import is_clutter
from dali_pipes.converters.formats.names import is_image_name
from dali_pipes.converters.source import Span
from dali_pipes.errors import SourceError
from dali_pipes.store import manifest


class Entry(NamedTuple):
    """An image, with the folders that lead to it. `name` is relative to the converted root."""

    name: str
    folders: tuple[str, ...]
    content: Span | SourceError


@dataclass(frozen=True)
class Tree:
    entries: list[Entry]
    #: The top-level folders, empty ones included.
    folders: set[str]

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Tree":
        listed = list(entries)
        return cls(listed, {entry.folders[0] for entry in listed if entry.folders})

    def below(self, folder: str) -> "Tree":
        return Tree.of(
            entry._replace(folders=entry.folders[1:])
            for entry in self.entries
            if entry.folders[:1] == (folder,)
        )


def subfolders(folder: Path) -> list[str]:
    """The folders in one that can be classes or splits."""
    with os.scandir(folder) as found:
        return sorted(item.name for item in found if item.is_dir() and not _ignored(item))


def walk(root: Path, wanted: Callable[[str], bool] = is_image_name) -> Tree:
    """The images below a folder, in the order of torchvision's `ImageFolder`."""
    entries = [_entry(root, name, ()) for name in _names(root, wanted)]
    names = subfolders(root)
    for name in names:
        folders = (normalized(name),)
        for folder in sorted(_descend(root / name, {root.resolve()}), key=str):
            inside = folder.relative_to(root)
            entries += [
                _entry(root, f"{inside}/{file}", folders) for file in _names(folder, wanted)
            ]
    return Tree(entries, set(map(normalized, names)))


def tar_files(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if archives.stem(path.name) and not is_clutter(path.name) and path.is_file()
    )


def unpack(
    tars: Sequence[Path], root: Path, scratch: Path, wanted: Callable[[str], bool] = is_image_name
) -> Tree:
    """The images in tar archives, sorted as if they had been extracted.

    An archive that is one of several, or nested, counts as a folder if it holds no folders of
    its own. Folders that wrap everything else, such as `dataset/`, do not count.
    """
    found = []
    for tar in tars:
        for parts, content in archives.index(tar, scratch, wanted):
            name = "/".join((os.path.relpath(tar, root), *parts))
            found.append((name, (tar.name, *parts) if len(tars) > 1 else parts, content))
    tree = _tree(found, archives_are_folders=False)
    if len(tree.folders) == 1:  # such as cat.tar and dog.tar, which both hold `images/`
        by_archive = _tree(found, archives_are_folders=True)
        return by_archive if len(by_archive.folders) > 1 else tree
    return tree


def _tree(
    found: list[tuple[str, tuple[str, ...], Span | SourceError]], archives_are_folders: bool
) -> Tree:
    entries = []
    for name, parts, content in found:
        folders = []
        for position, part in enumerate(parts[:-1], 2):
            stem = archives.stem(part)
            if stem is None or archives_are_folders or position == len(parts):
                folders.append(normalized(stem or part))
        entries.append(Entry(name, tuple(folders), content))
    entries.sort(key=lambda e: (e.folders[:1], "/".join(e.folders), e.name.rpartition("/")[2]))
    tree = Tree.of(entries)
    while _is_wrapped(tree):
        tree = tree.below(*tree.folders)
    return tree


def _is_wrapped(tree: Tree) -> bool:
    if len(tree.folders) != 1 or not all(entry.folders for entry in tree.entries):
        return False
    is_split = splits.canonical(*tree.folders) in ("train", "val", "test")
    return is_split or any(len(entry.folders) > 1 for entry in tree.entries)


def _entry(root: Path, name: str, folders: tuple[str, ...]) -> Entry:
    return Entry(name, folders, Span(os.path.join(root, name)))


def _ignored(item: os.DirEntry[str]) -> bool:
    return is_clutter(item.name) or manifest.is_store(Path(item.path))


def _names(folder: Path, wanted: Callable[[str], bool]) -> list[str]:
    with os.scandir(folder) as found:
        return sorted(
            item.name
            for item in found
            if wanted(item.name)
            and not is_clutter(item.name)
            and (item.is_file() or not os.path.exists(item))  # a dangling link gets reported
        )


def _descend(folder: Path, above: set[Path]) -> Iterator[Path]:
    """A folder and all below it. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if real not in above:
        yield folder
        for name in subfolders(folder):
            yield from _descend(folder / name, above | {real})
