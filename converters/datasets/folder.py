"""Images in class folders, on disk or inside tar archives."""

from collections.abc import Callable, Collection
from pathlib import Path

from dali_pipes.aliases import JsonObject
from dali_pipes.converters.discovery import class_folders, splits, trees
from dali_pipes.converters.discovery.classes import (
    ClassMap,
    Labelling,
    class_names,
    names_by_label,
    normalized,
)
from dali_pipes.converters.discovery.trees import Tree
from dali_pipes.converters.formats import archives
from dali_pipes.converters.formats.names import EXTENSIONS, is_image_name
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Request, Sample, Source, Span
from dali_pipes.errors import SourceError, listing, one_of, warn
from dali_pipes.fields import Field

#: One class with this many images is more likely a mistake than a trial.
_MANY = 10


def folder(
    request: Request,
    *,
    class_map: ClassMap | None = None,
    class_order: str | None = None,
    unlabelled: bool = False,
    exif: str = "apply",
) -> Source:
    """Images in one folder a class."""
    root = request.existing_root()
    if not root.is_dir():
        raise SourceError(f"{root} is a file, not a folder; for an archive, convert as 'tar'.")
    root, split = split_folder(root, request.split)
    labelling = Labelling.of(class_map, class_order, unlabelled)
    return from_folder(root, split, labelling, exif, request.is_image)


def tar(
    request: Request,
    *,
    class_map: ClassMap | None = None,
    class_order: str | None = None,
    unlabelled: bool = False,
    exif: str = "apply",
) -> Source:
    """Class folders in a tar or zip file, nested ones, or a folder of them."""
    root, inner_split, split = request.existing_root(), request.split, None
    if request.split is not None and root.is_dir():
        paths = _split_paths(root)
        if len(paths) != 1 or splits.match(request.split, paths):
            split = splits.choose(request.split, paths, root)
            root, inner_split = paths[split], None
    labelling = Labelling.of(class_map, class_order, unlabelled)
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
        tree, _, objection = classified(tree, root, labelling, training)
        if objection:
            raise SourceError(f"{objection} Other converters need the archive unpacked.")
        return labelled(tree, root, labelling, training, exif)

    named = splits.canonical(inner_split) if inner_split else split
    return Source(base, named, [*tars, *training_tars], read, _reuse_key(labelling, exif))


def split_folder(root: Path, wanted: str | None) -> tuple[Path, str | None]:
    """The folder of a split, and its name."""
    if wanted is None:
        return root, None
    names = trees.subfolders(root)
    split = splits.choose(wanted, names, root)
    others = [name for name in names if name != split]
    others_are_classes = others and not any(map(class_folders.split_word, others))
    if others_are_classes and not trees.subfolders(root / split):
        raise splits.NoSplitError(
            f"{root} has no splits: {split} is a class beside {listing(others, 3)}. If it is a "
            f"split, pass root={str(root / split)!r}."
        )
    return root / split, split


def from_folder(
    root: Path,
    split: str | None,
    labelling: Labelling,
    exif: str,
    wanted: Callable[[str], bool] = is_image_name,
) -> Source:
    found, training = trees.walk(root, wanted), training_classes(root)
    tree, tables, objection = classified(found, root, labelling, training)
    files = [entry.content.path for entry in found.entries if isinstance(entry.content, Span)]
    return Source(
        root,
        split,
        files + tables,
        lambda _: labelled(tree, root, labelling, training, exif),
        {**_reuse_key(labelling, exif), "folders": sorted(found.folders | set(training))},
        classes={"label": class_names(names_by_label(labelling.labels(tree.folders, training)))},
        objection=objection,
    )


def classified(
    tree: Tree, where: Path, labelling: Labelling, training: Collection[str], videos: bool = False
) -> tuple[Tree, list[str], str | None]:
    """The tree with classes for folders, any file that gave those, and any objection."""
    if labelling.unlabelled:
        return class_folders.unlabelled(tree), [], None
    if tree.folders & set(labelling.class_map or ()):
        return tree, [], None
    tree, tables = class_folders.with_known_labels(tree, where, training)
    if tables:
        return tree, tables, None
    return tree, [], class_folders.objection(tree, where, training, videos)


def checked_labels(
    tree: Tree, where: Path, labelling: Labelling, training: Collection[str]
) -> dict[str, int]:
    """The labels of a tree's folders, with a warning where its files get few or none."""
    labelling.check(tree.folders, training)
    labels = labelling.labels(tree.folders, training)
    loose = [entry.name for entry in tree.entries if not entry.folders]
    needs_labels = tree.folders or splits.canonical(where.name) in ("train", "val")
    if loose and needs_labels and not labelling.unlabelled:
        warn(
            f"{len(loose):,} files in {where} lie in no class folder, such as {loose[0]}, and get "
            "the label -1. If none has a class, pass unlabelled=True."
        )
    elif len(labels) == 1 and labelling.class_map is None:
        (name,) = labels
        if len(tree.entries) >= _MANY or name.lower() in class_folders.IMAGE_FOLDERS:
            warn(f"{where} has only the class {name!r}; for no labels, pass unlabelled=True.")
    return labels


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
    labels = checked_labels(tree, where, labelling, training)
    kept = [entry for entry in tree.entries if not entry.folders or entry.folders[0] in labels]
    samples = (
        Sample(name, content, {"label": labels[folders[0]] if folders else -1})
        for name, folders, content in kept
    )
    fields = {"label": Field("label", class_names(names_by_label(labels)))}
    left_out = Tally.of_files(entry.name for entry in tree.others)
    return Contents(fields, samples, length=len(kept), exif=exif, remarks=left_out)


def _reuse_key(labelling: Labelling, exif: str) -> JsonObject:
    return {**labelling.reuse_key, "exif": one_of("exif", exif, ("apply", "ignore"))}


def _training_sibling(path: Path) -> Path | None:
    """The training split beside a validation or test split, whose labels that one must share."""
    if splits.canonical(archives.stem(path.name) or path.name) not in ("val", "test"):
        return None
    paths = _split_paths(path.parent, tars_first=not path.is_dir())
    name = splits.match("train", paths)
    return paths[name] if name else None


def _split_paths(root: Path, tars_first: bool = True) -> dict[str, Path]:
    """The tar files and the folders in `root`, by the split that each would be."""
    folders = {name: root / name for name in trees.subfolders(root)}
    tars = {str(archives.stem(path.name)): path for path in trees.tar_files(root)}
    return folders | tars if tars_first else tars | folders


def _tars_at(path: Path) -> list[Path]:
    return trees.tar_files(path) if path.is_dir() else [path]
