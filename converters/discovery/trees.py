"""Listing the images below a folder or inside tar archives, each with its class folder."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dali_pipes.converters.discovery import splits
from dali_pipes.converters.discovery.classes import normalized
from dali_pipes.converters.formats import archives
from dali_pipes.converters.formats.archives import is_clutter
from dali_pipes.converters.formats.names import is_image_name, is_list_name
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
    #: The files of other types.
    others: list[Entry] = field(default_factory=list)

    @classmethod
    def of(cls, entries: Iterable[Entry], others: Iterable[Entry] = ()) -> "Tree":
        listed = list(entries)
        return cls(listed, {entry.folders[0] for entry in listed if entry.folders}, list(others))

    def below(self, folder: str) -> "Tree":
        """What lies in a folder, and the other files beside it."""

        def inside(entries: list[Entry], tops: list[tuple[str, ...]]) -> Iterator[Entry]:
            for entry in entries:
                if entry.folders[:1] in tops:
                    yield entry._replace(folders=entry.folders[1:])

        return Tree.of(inside(self.entries, [(folder,)]), inside(self.others, [(folder,), ()]))


def subfolders(folder: Path) -> list[str]:
    """The folders in one that can be classes or splits."""
    with os.scandir(folder) as found:
        return sorted(item.name for item in found if _is_folder(item) and not _ignored(item))


def walk(root: Path, wanted: Callable[[str], bool] = is_image_name) -> Tree:
    """The images below a folder, in the order of torchvision's `ImageFolder`."""
    names = subfolders(root)
    to_list: list[tuple[Path, tuple[str, ...]]] = [(root, ())]
    for name in names:
        below = sorted(_descend(root / name, {root.resolve()}), key=str)
        to_list += [(folder, (normalized(name),)) for folder in below]
    tree = Tree([], set(map(normalized, names)))
    for folder, folders in to_list:
        prefix = f"{folder.relative_to(root)}/" if folders else ""
        for file in file_names(folder):
            entry = Entry(prefix + file, folders, Span(os.path.join(folder, file)))
            if wanted(file):
                tree.entries.append(entry)
            else:
                tree.others.append(entry)
    return tree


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
        for parts, content in archives.index(tar, scratch, lambda n: wanted(n) or is_list_name(n)):
            name = "/".join((os.path.relpath(tar, root), *parts))
            found.append((name, (tar.name, *parts) if len(tars) > 1 else parts, content))
    tree = _tree(found, wanted, archives_are_folders=False)
    if len(tree.folders) == 1:  # such as cat.tar and dog.tar, which both hold `images/`
        by_archive = _tree(found, wanted, archives_are_folders=True)
        return by_archive if len(by_archive.folders) > 1 else tree
    return tree


def _tree(
    found: list[tuple[str, tuple[str, ...], Span | SourceError]],
    wanted: Callable[[str], bool],
    archives_are_folders: bool,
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
    images = [entry for entry in entries if wanted(entry.name)]
    tree = Tree.of(images, [entry for entry in entries if not wanted(entry.name)])
    while _is_wrapped(tree):
        (wrapper,) = tree.folders
        apart = [e for e in tree.others if e.folders[:1] not in ((), (wrapper,))]
        tree = tree.below(wrapper)
        tree.others.extend(apart)
    return tree


def _is_wrapped(tree: Tree) -> bool:
    if len(tree.folders) != 1 or not all(entry.folders for entry in tree.entries):
        return False
    is_split = splits.is_split(*tree.folders)
    return is_split or any(len(entry.folders) > 1 for entry in tree.entries)


def _ignored(item: os.DirEntry[str]) -> bool:
    return is_clutter(item.name) or manifest.is_store(Path(item.path))


def _is_folder(item: os.DirEntry[str]) -> bool:
    return os.path.isdir(item) if item.is_symlink() else item.is_dir()  # a link may be a loop


def file_names(folder: Path) -> list[str]:
    """With pipes and broken links, so that those are reported."""
    with os.scandir(folder) as found:
        return sorted(
            item.name for item in found if not (is_clutter(item.name) or _is_folder(item))
        )


def _descend(folder: Path, above: set[Path]) -> Iterator[Path]:
    """A folder and all below it. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if real not in above:
        yield folder
        for name in subfolders(folder):
            yield from _descend(folder / name, above | {real})
