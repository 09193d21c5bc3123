"""ImageNet (ILSVRC 2012): class folders, or the original archives with the devkit."""

import re
from dataclasses import replace
from pathlib import Path

from dali_pipes.converters.datasets.folder import from_folder, labelled
from dali_pipes.converters.discovery import class_folders, splits, trees
from dali_pipes.converters.discovery.classes import ClassMap, Labelling
from dali_pipes.converters.discovery.downloads import first_file
from dali_pipes.converters.discovery.trees import Tree
from dali_pipes.converters.formats import archives, mat, text
from dali_pipes.converters.source import Contents, Request, Source, Span
from dali_pipes.errors import SourceError, one_of

_DEVKIT = "ILSVRC2012_devkit_t12"
_META = "meta.mat"
_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_WNID = re.compile(r"n\d{8}\b")
_SPLIT_NAME = re.compile(r"(?:ILSVRC2012_img_)?(train|val|valid|validation|test)(?:_v\d+)?", re.I)


def imagenet(
    request: Request, *, class_map: ClassMap | None = None, exif: str = "ignore"
) -> Source:
    """ILSVRC 2012 as class folders, as the original tars with the devkit, or as Kaggle has it."""
    root = request.existing_root()
    kaggle = (root / inside for inside in ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC"))
    root = next((folder for folder in kaggle if folder.is_dir()), root)
    labelling = _by_wnid(Labelling.of(class_map, "sorted"))
    paths = _split_paths(root) if root.is_dir() else {}
    wanted = request.split
    if not paths:  # `root` is itself one split
        roots_split = _split_of(root)
        if roots_split is None and not (root.is_dir() and trees.subfolders(root)):
            raise SourceError(
                f"{root} holds no ImageNet split: expected train/ or val/, class folders, or "
                "ILSVRC2012_img_train.tar or ILSVRC2012_img_val.tar."
            )
        only_split = roots_split or splits.canonical(wanted or "train")
        paths = {only_split: root}
        wanted = wanted or roots_split
        root = root.parent
    split = splits.choose(wanted, paths, request.root)
    path = paths[split]
    if path.is_dir() and trees.subfolders(path):
        return from_folder(path, split, labelling, exif)

    base = path if path.is_dir() else path.parent
    tars = trees.tar_files(path) if path.is_dir() else [path]
    flat = None if tars else trees.walk(path)
    devkit = _devkit_files([root, base]) if split == "val" else []
    if flat and not devkit and class_folders.with_known_labels(flat, path, ())[1]:
        return from_folder(path, split, labelling, exif)
    train = _split_paths(root).get("train")
    training = trees.subfolders(train) if train and train != path and train.is_dir() else []

    def read(scratch: Path) -> Contents:
        tree = flat or trees.unpack(tars, base, scratch)
        if split == "val" and tree.entries and not tree.folders:
            tree, wnids = _sorted_by_ground_truth(tree, devkit, path)
            return labelled(tree, path, labelling, training or wnids, exif)
        return labelled(tree, path, labelling, training, exif)

    images = [e.content.path for e in flat.entries if isinstance(e.content, Span)] if flat else []
    one_of("exif", exif, ("apply", "ignore"))
    reuse_key = {**labelling.reuse_key, "exif": exif, "folders": training}
    return Source(base, split, [*tars, *images, *devkit], read, reuse_key)


def _by_wnid(labelling: Labelling) -> Labelling:
    """Keep only the WordNet id of names from lists such as `synset_words.txt`."""
    if labelling.class_map is None:
        return labelling
    labels = {}
    for name, label in labelling.class_map.items():
        wnid = _WNID.match(name)
        labels[wnid[0] if wnid else name] = label
    return replace(labelling, class_map=labels)


def _split_of(path: Path) -> str | None:
    found = _SPLIT_NAME.fullmatch(archives.stem(path.name) or path.name)
    return splits.canonical(found[1]) if found else None


def _split_paths(root: Path) -> dict[str, Path]:
    """Each split's folder or, failing that, its archive."""
    paths = [*trees.tar_files(root), *(root / name for name in trees.subfolders(root))]
    return {split: path for path in paths if (split := _split_of(path))}


def _devkit_files(roots: list[Path]) -> list[Path]:
    folders = [root / inside for root in roots for inside in (f"{_DEVKIT}/data", "data", "")]
    meta, truth = (first_file(folders, [name]) for name in (_META, _TRUTH))
    if meta and truth:
        return [meta, truth]
    archive = first_file(roots, [f"{_DEVKIT}.tar.gz", f"{_DEVKIT}.tar"])
    return [archive] if archive else []


def _sorted_by_ground_truth(tree: Tree, devkit: list[Path], path: Path) -> tuple[Tree, list[str]]:
    """A flat validation set as if it lay in class folders, and the ids of all classes."""
    truth, wnids = _ground_truth(devkit, path)
    entries = []
    for entry in tree.entries:
        number = re.search(r"_(\d{8})\.\w+$", entry.name)
        if not number or not 1 <= int(number[1]) <= len(truth):
            raise SourceError(
                f"{entry.name} in {path} has no line among the {len(truth):,} of {_TRUTH}; "
                "validation images must keep names like ILSVRC2012_val_00000001.JPEG."
            )
        entries.append(entry._replace(folders=(truth[int(number[1]) - 1],)))
    return Tree.of(sorted(entries, key=lambda entry: entry.folders), tree.others), wnids


def _ground_truth(devkit: list[Path], images: Path) -> tuple[list[str], list[str]]:
    if len(devkit) == 1:
        files = archives.read_members(devkit[0], lambda name: name in (_META, _TRUTH))
    else:
        files = {path.name: text.read(path) for path in devkit}
    if len(files) < 2:
        raise SourceError(
            f"{images} has no class folders, so its labels need {_META} and {_TRUTH}; "
            f"put {_DEVKIT}.tar.gz beside it."
        )
    instead = f"get {_DEVKIT}.tar.gz again"
    synsets = mat.load(files[_META], _META, ["synsets"], instead, squeeze_me=True)["synsets"]
    try:
        leaves = synsets[synsets["num_children"] == 0]
        wnids = {str(int(leaf["ILSVRC2012_ID"])): str(leaf["WNID"]) for leaf in leaves}
    except (IndexError, TypeError, ValueError) as error:
        raise SourceError(f"{_META} is not the devkit's: {error}; {instead}.") from None
    truth = []
    for number, line in text.lines(files[_TRUTH], _TRUTH):
        if line not in wnids:
            raise SourceError(
                f"{_TRUTH}, line {number}, holds {line!r}, not a class id from 1 to {len(wnids):,}."
            )
        truth.append(wnids[line])
    return truth, list(wnids.values())
