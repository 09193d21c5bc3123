"""Images in class folders, on disk or inside tar archives."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from dali_pipes.converters.discovery import splits, trees
from dali_pipes.converters.discovery.classes import (
    Labelling,
    class_names,
    names_by_label,
    normalized,
)
from dali_pipes.converters.discovery.trees import Tree
from dali_pipes.converters.formats import archives
from dali_pipes.converters.formats.names import EXTENSIONS, is_image_name
from dali_pipes.converters.source import Contents, Request, Sample, Source, Span
from dali_pipes.errors import SourceError, listing, one_of, warn
from dali_pipes.fields import Field


def folder(
    request: Request, *, class_map: Any = None, class_order: str | None = None, exif: str = "apply"
) -> Source:
    """Images in one folder a class."""
    root = request.existing_root()
    if not root.is_dir():
        raise SourceError(f"{root} is a file, not a folder; for an archive, convert as 'tar'.")
    split = None
    if request.split is not None:
        split = splits.choose(request.split, trees.subfolders(root), root)
        root = root / split
    return from_folder(root, split, Labelling.of(class_map, class_order), exif, request.is_image)


def tar(
    request: Request, *, class_map: Any = None, class_order: str | None = None, exif: str = "apply"
) -> Source:
    """Class folders in a tar or zip file, nested ones, or a folder of them."""
    root, inner_split, split = request.existing_root(), request.split, None
    if request.split is not None and root.is_dir():
        places = _places(root)
        if len(places) != 1 or splits.match(request.split, places):
            split = splits.choose(request.split, places, root)
            root, inner_split = places[split], None
    labelling = Labelling.of(class_map, class_order)
    tars = _tars_at(root)
    if not tars:
        raise SourceError(
            f"{root} holds no tar or zip file; for plain folders, convert as 'folder'."
        )
    base = root if root.is_dir() else root.parent
    sibling = _training_sibling(root)
    training_tars = _tars_at(sibling) if sibling and labelling.class_map is None else []

    def read(scratch: Path) -> Contents:
        tree = trees.unpack(tars, base, scratch, request.is_image)
        training: Collection[str] = ()
        if inner_split is not None:
            if "train" in map(splits.canonical, tree.folders):
                training = tree.below(splits.choose("train", tree.folders, root)).folders
            tree = tree.below(splits.choose(inner_split, tree.folders, root))
        elif training_tars:
            training = trees.unpack(training_tars, base, scratch, request.is_image).folders
        return labelled(tree, root, labelling, training, exif)

    named = split or (inner_split and splits.canonical(inner_split))
    return Source(base, named, [*tars, *training_tars], read, _reuse_key(labelling, exif))


def from_folder(
    root: Path,
    split: str | None,
    labelling: Labelling,
    exif: str,
    wanted: Callable[[str], bool] = is_image_name,
) -> Source:
    tree = trees.walk(root, wanted)
    training = training_classes(root)
    files = [entry.content.path for entry in tree.entries if isinstance(entry.content, Span)]
    reuse_key = {**_reuse_key(labelling, exif), "folders": sorted(tree.folders | set(training))}
    return Source(
        root, split, files, lambda _: labelled(tree, root, labelling, training, exif), reuse_key
    )


def training_classes(folder: Path) -> list[str]:
    """The class folders of the training split, if `folder` is a validation or test split."""
    sibling = _training_sibling(folder)
    return list(map(normalized, trees.subfolders(sibling))) if sibling and sibling.is_dir() else []


def labelled(
    tree: Tree, where: Path, labelling: Labelling, training: Collection[str], exif: str
) -> Contents:
    """A tree's images, with their top-level folders as classes."""
    if not tree.entries:
        raise SourceError(
            f"{where} holds no images (files that end in {listing(EXTENSIONS)}); NumPy files need "
            "fields={'image': 'dense'}."
        )
    if {"train", "val", "test"} >= set(map(splits.canonical, tree.folders)) > {"train"}:
        warn(
            f"The classes of {where} are {listing(sorted(tree.folders))}, which look like splits; "
            "pass split= to convert one of them."
        )
    labels = labelling.labels(tree.folders, training)
    kept = [entry for entry in tree.entries if not entry.folders or entry.folders[0] in labels]
    samples = (
        Sample(name, content, {"label": labels[folders[0]] if folders else -1})
        for name, folders, content in kept
    )
    fields = {"label": Field("label", class_names(names_by_label(labels)))}
    return Contents(fields, samples, length=len(kept), exif=exif)


def _reuse_key(labelling: Labelling, exif: str) -> dict[str, Any]:
    return {**labelling.reuse_key, "exif": one_of("exif", exif, ("apply", "ignore"))}


def _training_sibling(place: Path) -> Path | None:
    """The training split beside a validation or test split, whose labels that one must share."""
    if splits.canonical(archives.stem(place.name) or place.name) not in ("val", "test"):
        return None
    places = _places(place.parent, tars_first=not place.is_dir())
    name = splits.match("train", places)
    return places[name] if name else None


def _places(root: Path, tars_first: bool = True) -> dict[str, Path]:
    """The tar files and the folders in `root`, by the split that each would be."""
    folders = {name: root / name for name in trees.subfolders(root)}
    tars = {str(archives.stem(path.name)): path for path in trees.tar_files(root)}
    return folders | tars if tars_first else tars | folders


def _tars_at(place: Path) -> list[Path]:
    return trees.tar_files(place) if place.is_dir() else [place]
