"""Where Ultralytics, Roboflow and labelling tools put a YOLO dataset's files."""

import itertools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dali_pipes.aliases import Record
from dali_pipes.converters.discovery import listed_files, pairing, splits, trees
from dali_pipes.converters.discovery.class_folders import split_word
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import text
from dali_pipes.converters.source import Request
from dali_pipes.errors import SourceError, listing

CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


class Layout(NamedTuple):
    root: Path
    split: str
    images: list[Path]
    #: The folders that were searched for them.
    folders: list[Path]
    #: What `data.yaml` holds. Without one, a list of classes gives the `names`.
    settings: Record
    #: The file that holds those.
    file: Path | None
    #: Every list of classes among the files, with its names. labelImg writes one in each folder.
    lists: Mapping[Path, list[str]]


def locate(request: Request) -> Layout:
    root = request.existing_root()
    files = [root] if root.is_file() else sorted(root.glob("[!.]*.y*ml"))
    files = [path for path in files if path.stem in ("data", "dataset")] or files
    if len(files) > 1:
        raise SourceError(f"{root} holds {listing(p.name for p in files)}; pass one as root=.")
    return _by_settings(files[0], request.split) if files else _by_folders(root, request.split)


def label_file(image: Path) -> Path:
    """In the folder `labels` that takes the place of the last `images`, or beside the image."""
    start, found, rest = str(image.with_suffix(".txt")).rpartition("/images/")
    candidates = [image.with_suffix(".txt")]
    if found:
        candidates.insert(0, Path(f"{start}/labels/{rest}"))
    return next(filter(os.path.lexists, map(on_disk, candidates)), candidates[0])


def _by_settings(path: Path, wanted: str | None) -> Layout:
    import yaml

    try:  # as text, or else the class `no` would be False and `010` would be 8
        settings = yaml.load(text.decode(text.read(path), path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SourceError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise SourceError(f"{path} must hold keys such as train, val and names.")
    given = {key: value for key, value in settings.items() if value and value not in ("null", "~")}
    available = [key for key in given if key not in ("path", "names", "nc", "download")]
    split = splits.choose(wanted, list(filter(splits.is_split, available)) or available, path)

    images, folders = [], []
    sources = given[split] if isinstance(given[split], list) else [given[split]]
    for name in sources:
        source = _resolved(path, str(given.get("path", "")), str(name))
        if source.is_dir():
            folders.append(source)
            images += [source / entry.name for entry in trees.walk(source).entries]
        elif listed := names_in(source):
            images += listed_files.located(listed, source.parent, source, split)
    return Layout(path.parent, split, images, folders, given, path, _class_lists(path, images))


def _class_lists(settings_file: Path, images: list[Path]) -> dict[Path, list[str]]:
    """Those beside the settings, and in the folders of the images' labels."""
    one_image_a_folder = {image.parent: image for image in images}.values()
    label_folders = sorted({label_file(image).parent for image in one_image_a_folder})
    lists = {}
    for folder, name in itertools.product([settings_file.parent, *label_folders], CLASS_LISTS):
        if (folder / name).is_file():
            with suppress(SourceError):  # it is only compared
                lists[folder / name] = names_in(folder / name)
    return lists


def _resolved(file: Path, base: str, name: str) -> Path:
    """Paths are often another machine's, and Roboflow starts each with a `../` too many."""
    name, base = name.replace("\\", "/"), base.replace("\\", "/")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    without_dots = "/".join(part for part in parts if part != "..")
    spellings = [name, without_dots] if name.startswith("/") else [without_dots, name]
    candidates = [file.parent / base / spelling for spelling in spellings]
    candidates.append(file.parent / name)
    for start in range(len(parts)):
        tail = parts[start:]
        if start == 0 or split_word("/".join(tail)):  # what remains must still tell the split
            candidates.append(file.parent.joinpath(*tail))
    for candidate in map(on_disk, candidates):
        if os.path.exists(candidate):
            return Path(os.path.abspath(candidate))
    raise SourceError(f"{file} names {name}, but {candidates[0]} does not exist.")


def _by_folders(root: Path, wanted: str | None) -> Layout:
    tree = trees.walk(root)
    names = [entry.name for entry in tree.entries]
    if not names:
        raise SourceError(f"{root} holds neither a data.yaml nor images.")
    # CVAT's folders are called obj_train_data and obj_valid_data.
    plain = {name: re.sub(r"^obj_(\w+)_data/", r"\1/", name) for name in names}
    split, belongs = pairing.chosen_split(plain.values(), wanted, root)
    images = [root / name for name in names if belongs(plain[name])]
    paths = (root / entry.name for entry in tree.others if Path(entry.name).name in CLASS_LISTS)
    lists = {path: names_in(path) for path in paths}
    file = next(iter(lists), None)
    settings = {"names": lists[file]} if file else {}
    folders = sorted({path.parent for path in images})
    return Layout(root, split, images, folders, settings, file, lists)


def names_in(path: Path) -> list[str]:
    return [line for _, line in text.lines(text.read(path), path)]
