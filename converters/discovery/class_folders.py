"""Telling class folders from other layouts, whose folders must not pass for classes."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from dali_pipes.converters.discovery import splits
from dali_pipes.converters.discovery.trees import Entry, Tree
from dali_pipes.converters.formats import text
from dali_pipes.converters.formats.names import is_list_name
from dali_pipes.converters.source import Span
from dali_pipes.errors import SourceError, listing

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "data")
MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "annotation", "gt", "seg")
_ANNOTATION_FOLDERS = (*MASK_FOLDERS, "segmentationclass", "imagesets")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?![a-z])")
_WAYS_OUT = (
    "If the folders are the classes, list them in class_map=; for no labels, pass unlabelled=True."
)
#: The files in which well-known sets keep a flat validation folder's classes, by where they lie.
_TINY_IMAGENET, _KAGGLE_IMAGENET = "val_annotations.txt", "LOC_val_solution.csv"
_HEAD = 1 << 20


def objection(
    tree: Tree, where: Path, training: Collection[str], videos: bool = False
) -> str | None:
    """Why a tree's top-level folders are not its classes, if they are not."""
    cause = _splits(tree)
    if cause is None:
        cause = _annotated(tree, where, training, videos)
    if cause is None:
        cause = _one_folder(tree, where, training)
    if cause is None:
        return None
    return f"{where} does not hold one folder for each class: {cause}. {_WAYS_OUT}"


def with_known_labels(tree: Tree, where: Path, training: Collection[str]) -> tuple[Tree, list[str]]:
    """A split of Tiny-ImageNet or Kaggle's ImageNet as if in class folders, and its label file."""
    if len(tree.folders) > 1 or tree.folders & set(training) or not tree.entries:
        return tree, []
    tables = [e for e in tree.others if os.path.basename(e.name) == _TINY_IMAGENET]
    if os.path.basename(tree.entries[0].name).startswith("ILSVRC2012_val_"):
        paths = (folder / _KAGGLE_IMAGENET for folder in list(where.parents)[:4])
        tables += [Entry(str(path), (), Span(str(path))) for path in paths if path.is_file()]
    file = tables[0].content if tables else None
    if not isinstance(file, Span):
        if training and {name.lower() for name in tree.folders} <= set(IMAGE_FOLDERS):
            return unlabelled(tree), []
        return tree, []
    rows = (re.findall(r'[^\s,;"]+', line) for _, line in text.lines(file.read(), tables[0].name))
    classes = {_stem(row[0]): row[1] for row in rows if len(row) > 1}
    if absent := [entry.name for entry in tree.entries if _stem(entry.name) not in classes]:
        raise SourceError(f"{tables[0].name} has no line for {listing(absent, 3)} in {where}.")
    entries = (entry._replace(folders=(classes[_stem(entry.name)],)) for entry in tree.entries)
    others = (entry for entry in tree.others if entry is not tables[0])
    return Tree.of(sorted(entries, key=lambda entry: entry.folders), others), [file.path]


def unlabelled(tree: Tree) -> Tree:
    return Tree.of((entry._replace(folders=()) for entry in tree.entries), tree.others)


def split_word(name: str) -> str | None:
    """The split that a name such as `seg_train` or `val2017` speaks of."""
    found = _SPLIT_WORD.search(name.lower())
    return splits.canonical(found[1]) if found else None


def _splits(tree: Tree) -> str | None:
    """A class may be called train, but hardly beside one that is called test."""
    by_rest: dict[str, dict[str | None, str]] = {}
    for name in sorted(tree.folders):
        by_rest.setdefault(_SPLIT_WORD.sub("*", name.lower()), {})[split_word(name)] = name
    for names in by_rest.values():
        if len(names) > 1 or (len(tree.folders) == 1 and splits.is_split(*names.values())):
            first = names.get("train") or min(names.values())
            return f"{listing(names.values())} look like splits, so pass split={first!r}"
    return None


def _annotated(tree: Tree, where: Path, training: Collection[str], videos: bool) -> str | None:
    """A sign that the labels lie in other files than the images."""
    if not tree.entries:
        return None
    names = {name.lower() for name in tree.folders}
    has_both_folders = bool(names & set(IMAGE_FOLDERS) and names & set(_ANNOTATION_FOLDERS))
    with_images = {entry.folders[0].lower() for entry in tree.entries if entry.folders}
    has_several_classes = len(with_images) > 1 or (with_images and len(training) > 1)
    if has_several_classes and not has_both_folders:
        return None
    if has_both_folders and with_images & set(_ANNOTATION_FOLDERS) and not videos:
        kind = "voc-segmentation" if "segmentationclass" in with_images else "mask-folder"
        return f"it has images and masks, so convert it as {kind!r}"
    if len(names) < 2 and any("ILSVRC2012_val_" in entry.name for entry in tree.entries):
        return "it has ImageNet's validation images, so convert it as 'imagenet'"
    if cause := _label_files(tree, where, videos):
        return cause
    return f"it has {listing(sorted(tree.folders))}" if has_both_folders else None


def _label_files(tree: Tree, where: Path, videos: bool) -> str | None:
    """A sign that each image has a file of labels, or that one file lists them all."""
    stems = {_stem(entry.name) for entry in tree.entries}
    files = [entry for entry in tree.others if is_list_name(entry.name)]
    sidecars = [entry for entry in files if _stem(entry.name) in stems]
    if sidecars and 2 * len(sidecars) >= min(len(stems), 40) and not videos:
        return f"its images have files such as {sidecars[0].name}, so {_by_sidecars(sidecars)}"

    is_split = splits.canonical(where.name) in ("train", "val")
    if where.is_dir() and (is_split or where.name.lower() in IMAGE_FOLDERS):
        beside = sorted(path for path in where.parent.iterdir() if is_list_name(path.name))
        files += [Entry(str(path), (), Span(str(path))) for path in beside if path.is_file()]
    for entry in files[:50]:
        if "submission" in entry.name.lower():
            continue
        head = _head(entry)
        if _mentions(head, stems):
            return f"{entry.name} lists its files, so {_by_list(entry.name, head, videos)}"
    return None


def _one_folder(tree: Tree, where: Path, training: Collection[str]) -> str | None:
    if len(tree.folders | set(training)) != 1 or not all(entry.folders for entry in tree.entries):
        return None
    folders = {os.path.dirname(entry.name) for entry in tree.entries}
    common = os.path.commonpath(list(folders) or [""])
    # Large sets of unlabelled photos, such as FFHQ, come in folders like 00000 and 01000.
    is_sharded = all(re.fullmatch(r"\d+000", os.path.basename(folder)) for folder in folders)
    if len(folders) > 1 and common not in folders and (where / common).is_dir() and not is_sharded:
        return f"all lies in folders below {common}, so pass root={str(where / common)!r}"
    return None


def _by_sidecars(sidecars: list[Entry]) -> str:
    ((suffix, _),) = Counter(os.path.splitext(e.name)[1].lower() for e in sidecars).most_common(1)
    head = "".join(_head(entry) for entry in sidecars[:20] if entry.name.lower().endswith(suffix))
    if suffix == ".xml":
        return "convert it as 'voc-detection'"
    if suffix == ".json" and '"shapes"' in head:
        return "convert it as 'labelme'"
    if suffix == ".txt" and re.match(r"\s*(\d+( +[\d.e-]+){4}|$)", head):
        return "convert it as 'yolo'"
    return "pack both into a tar file, side by side, and convert that as 'webdataset'"


def _by_list(name: str, head: str, videos: bool) -> str:
    if name.lower().endswith(".json") and '"file_name"' in head and not videos:
        return f"convert it as 'coco' with annotations={name!r}"
    if name.lower().endswith((".json", ".xml")):
        forms = "CSV" if videos else "CSV, COCO, VOC or YOLO"
        return f"export the labels as {forms}, and convert that"
    return f"convert it as {'video-table' if videos else 'csv'!r} with annotations={name!r}"


def _mentions(head: str, stems: set[str]) -> bool:
    cells: Iterable[str] = re.split(r"""[\r\n,;\t|"'/\\]+""", head)
    words = {word for cell in cells for word in (cell.strip(), *cell.split())}
    found = stems & (words | {os.path.splitext(word)[0] for word in words})
    return 2 * len(found) >= min(len(stems), 40)


def _head(entry: Entry) -> str:
    file = entry.content
    if not isinstance(file, Span) or not os.path.isfile(file.path):
        return ""
    data = file._replace(length=file.length if 0 <= file.length < _HEAD else _HEAD).read()
    return data.replace(b"\0", b"").decode("utf-8-sig", "replace")


def _stem(name: str) -> str:
    return os.path.splitext(os.path.basename(name))[0]
