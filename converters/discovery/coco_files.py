"""Where COCO, LVIS and labelling tools put a JSON file and its images."""

import os
import re
from pathlib import Path

from dali_pipes.aliases import StrPath
from dali_pipes.converters.discovery import layouts, listed_files, splits, trees
from dali_pipes.converters.discovery.class_folders import split_word
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.source import Request
from dali_pipes.errors import SourceError, listing

_OTHER_SPLIT = re.compile(r"(?<![a-z])(val(id|idation)?|test(ing|-dev)?)(?![a-z])", re.I)


def locate(
    request: Request, kind: str, given: StrPath | None, year: int | str | None
) -> tuple[Path, str | None, Path]:
    """The root, the split, and its file of this `kind`: instances or captions."""
    root = request.existing_root()
    if given is not None:
        return root, request.split, layouts.given_file(root, given)
    if root.is_file():
        is_apart = root.parent.name.lower() == "annotations"
        return root.parent.parent if is_apart else root.parent, request.split, root
    found = _official(root, kind, year)
    if not found and not year:
        found = _exported(root)
    if not found:
        raise SourceError(
            f"{root} holds no annotations/{kind}_{{split}}{year or ''}.json; pass annotations=, "
            "or get the files from https://cocodataset.org."
        )
    wanted = request.split or splits.match(root.name, found)
    has_no_splits = len(found) == 1 and not splits.is_split(*found)
    if has_no_splits and splits.match(wanted or "train", ["train"]):
        wanted = min(found)  # an export without splits, such as CVAT's `default`
    split = splits.choose(wanted, found, root)
    return root, split, found[split]


def training_file(path: Path) -> Path | None:
    """The training split's file beside another split's, by their names or their folders'."""
    tail = os.path.join(path.parent.name, path.name)
    for word in ("train", "training", "Train"):
        in_other_folder = path.parent.parent / _OTHER_SPLIT.sub(word, tail)
        beside = path.with_name(_OTHER_SPLIT.sub(word, path.name))
        for other in (beside, in_other_folder):
            if other != path and other.is_file():
                return other
    return None


def images(root: Path, path: Path, split: str | None, names: list[str]) -> tuple[Path, list[Path]]:
    """The folder of the images that the file lists, and each one's path."""
    if not names:
        raise SourceError(f"{path} is empty: it lists no image.")
    suffix = path.stem.rpartition("_")[2].replace("-dev", "")
    inside = [suffix, f"images/{suffix}", split or "", "images", ""]
    some_names = names[:: len(names) // 100 + 1]
    for folder in [root / name for name in inside] + [path.parent]:
        if any(os.path.exists(on_disk(folder / name)) for name in some_names):
            return folder, [folder / name for name in names]
    return root, listed_files.located(names, root, path, split)


def _official(root: Path, kind: str, year: int | str | None) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in (root.parent / "annotations", root, root / "annotations"):
        for path in sorted(folder.glob("*.json")):  # so the latest year wins
            named = re.fullmatch(rf"(?:{kind}|image_info)_(\D+)(\d{{4}})?", path.stem)
            if named and year in (None, named[2], int(named[2] or 0)):
                found[named[1]] = found[named[1] + (named[2] or "")] = path
    return found


def _exported(root: Path) -> dict[str, Path]:
    """The JSON files by the split that their own name, or their folder's, speaks of."""
    inside = [n for n in trees.subfolders(root) if split_word(n) or n.lower() == "annotations"]
    found: dict[str, Path] = {}
    for folder in (root, *(root / name for name in inside)):
        for path in sorted(folder.glob("[!.]*.json")):
            split = split_word(path.stem)
            if split is None and (folder != root or splits.is_split(root.name)):
                split = split_word(folder.name)
            split = split or "default"
            if found.setdefault(split, path) != path:
                names = listing([found[split], path])
                raise SourceError(f"{root} holds {names}; choose with annotations=.")
    return found
