"""Finding the images that are listed by another machine's paths, or by bare ids."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

from dali_pipes.converters.discovery import trees
from dali_pipes.converters.discovery.class_folders import IMAGE_FOLDERS, split_word
from dali_pipes.converters.discovery.spelling import folded, on_disk
from dali_pipes.converters.formats.names import EXTENSIONS, is_image_name
from dali_pipes.errors import SourceError, listing

#: A folder below the root, as its folded path components.
_Folder = tuple[str, ...]
#: By folder, and then by listed name: how many of the name's own folders agree, and the file.
_Fits = dict[_Folder, dict[str, tuple[int, str]]]


def image_file(folder: Path, stem: str) -> Path:
    """The image of this name, whichever extension it has."""
    paths = (folder / f"{stem}{suffix}" for suffix in (".jpg", ".JPG", ".jpeg", ".JPEG", ".png"))
    if exact := next(filter(os.path.isfile, paths), None):
        return exact
    others = (on_disk(folder / f"{stem}{suffix}") for suffix in (*EXTENSIONS, ""))
    return next(filter(os.path.isfile, others), folder / f"{stem}.jpg")


def located(
    names: Sequence[str],
    root: Path,
    listed_in: Path,
    split: str | None,
    is_image: Callable[[str], bool] = is_image_name,
) -> list[Path]:
    """Each name's file, or else where it was expected.

    If none lies where its name says, one folder below `root` takes the place of the paths' starts.
    All use the same one, so that a missing file is never replaced by a namesake.
    """

    def direct(name: str) -> Path:
        return root / name if is_image(name) else image_file(root, name)

    if any(os.path.isfile(on_disk(direct(name))) for name in names[:: len(names) // 200 + 1]):
        return list(map(direct, names))
    fits, bare = _matches(names, root, is_image)
    if not fits:
        raise SourceError(f"{listed_in} lists {names[0]}, but {root} holds none of its images.")
    folder = _best(fits, split or listed_in.stem, listed_in)
    home = split_word("/".join(folder))  # ids may be spread over the folders of one split
    found = {name: file for name, file in bare.items() if split_word(os.path.dirname(file)) == home}
    found |= {name: file for name, (_, file) in fits[folder].items()}
    owners: dict[str, str] = {}
    for name, file in found.items():
        if owners.setdefault(file, name) != name:
            raise SourceError(
                f"{listed_in} lists both {owners[file]} and {name}, but {root} has only {file}."
            )
    return [root / found.get(name, name) for name in names]


def _matches(
    names: Sequence[str], root: Path, is_image: Callable[[str], bool]
) -> tuple[_Fits, dict[str, str]]:
    """The folders from which each name could start, and the only file of each bare id."""
    by_name = defaultdict(list)
    for entry in trees.walk(root, is_image).entries:
        *above, file = folded(entry.name).split("/")
        for key in (file, os.path.splitext(file)[0]):
            by_name[key].append((tuple(above), entry.name))

    fits: _Fits = defaultdict(dict)
    bare = {}
    for name in dict.fromkeys(names):
        *listed_folders, last = re.split(r"[/\\]|\?d=", folded(unquote(name)))
        # Label Studio puts eight hex digits in front of an uploaded file's name.
        namesakes = by_name.get(last) or by_name.get(re.sub("^[0-9a-f]{8}-", "", last), [])
        for folder, file in namesakes:
            for depth in range(min(len(folder), len(listed_folders)) + 1):
                if depth and folder[-depth] != listed_folders[-depth]:
                    break
                from_start = fits[folder[: len(folder) - depth]]
                from_start[name] = max(from_start.get(name, (-1, "")), (depth, file))
        if len(namesakes) == 1 and not listed_folders:
            bare[name] = namesakes[0][1]
    return fits, bare


def _best(fits: _Fits, hint: str, listed_in: Path) -> _Folder:
    """The folder that holds the most, and then by the agreeing folders, and by its name."""

    def rank(folder: _Folder) -> tuple[int, ...]:
        split = split_word("/".join(folder))
        return (
            len({file for _, file in fits[folder].values()}),
            sum(depth for depth, _ in fits[folder].values()),
            bool(split and split in hint.lower()),
            bool(set(folder) & set(IMAGE_FOLDERS)),
        )

    first, *rest = sorted(fits, key=rank, reverse=True)
    rest = [folder for folder in rest if fits[folder].keys() & fits[first].keys()]
    if rivals := [folder for folder in rest[:3] if rank(folder) == rank(first)]:
        files = [min(fits[folder].values())[1] for folder in (first, *rivals)]
        raise SourceError(
            f"{listed_in} may mean any of {listing(files)}; pass the right folder as root=, and "
            "the file as annotations=."
        )
    return first
