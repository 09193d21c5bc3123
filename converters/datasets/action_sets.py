"""Kinetics, UCF101 and HMDB51: videos of actions, with their published split lists."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dali_pipes.aliases import StrPath
from dali_pipes.converters.datasets.videos import in_folders, settings, source_of, with_settings
from dali_pipes.converters.discovery import layouts, splits, trees
from dali_pipes.converters.discovery.classes import (
    Labelling,
    names_by_label,
    normalized,
)
from dali_pipes.converters.discovery.downloads import first_file
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import delimited, text
from dali_pipes.converters.formats.names import is_video_name
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import (
    Request,
    Source,
    VideoSettings,
)
from dali_pipes.errors import (
    SourceError,
    one_of,
)

_SORTED = Labelling(None, "sorted")


@with_settings
def kinetics(request: Request, *, num_classes: int | str = "400", **video: Any) -> Source:
    """Kinetics 400, 600 or 700, in class folders or flat beside their CSV files."""
    one_of("num_classes", str(num_classes), ("400", "600", "700"))
    root, how = request.existing_root(), settings(**video)
    if splits.is_split(root.name):
        root, wanted = root.parent, request.split or root.name
    else:
        wanted = request.split or "train"
    split = splits.choose(
        wanted, set(trees.subfolders(root)) - {"annotations", "tars", "files"}, root
    )
    table = first_file([root / "annotations", root], [f"{split}.csv"])
    training_table = first_file([root / "annotations", root], ["train.csv"])
    tree = trees.walk(root / split, is_video_name)
    is_flat = 2 * sum(not entry.folders for entry in tree.entries) >= len(tree.entries)
    if table is None or not is_flat:
        return in_folders(root / split, split, _SORTED, how)
    listed = _kinetics_table(table)
    training = _kinetics_table(training_table) if training_table else listed
    classes, training_classes = set(listed.values()) - {""}, set(training.values()) - {""}
    _SORTED.check(classes, training_classes)
    labels = _SORTED.labels(classes, training_classes)
    paths = {os.path.basename(entry.name): entry.name for entry in reversed(tree.entries)}
    videos = [(paths.get(name, name), labels.get(action, -1)) for name, action in listed.items()]
    used = {name for name, _ in videos}
    unused = (entry.name for entry in (*tree.entries, *tree.others) if entry.name not in used)
    left_out = Tally.of_files(unused, f"that {table.name} does not list")
    return source_of(root / split, split, videos, names_by_label(labels), how, [table], left_out)


@with_settings
def ucf101(
    request: Request,
    *,
    annotation_path: StrPath | None = None,
    fold: int = 1,
    train: bool | None = None,
    **video: Any,
) -> Source:
    """101 actions; splits train and test of folds 1 to 3."""
    root, lists, split = _layout(
        request, annotation_path, train, ("UCF-101", "UCF101", "videos"), "ucfTrainTestlist"
    )
    path = lists / f"{split}list{one_of('fold', fold, (1, 2, 3)):02d}.txt"
    names = [cells[0].replace("\\", "/") for _, cells in text.rows(path)]
    return _by_list(root, split, names, lists, [path], fold, settings(**video))


@with_settings
def hmdb51(
    request: Request,
    *,
    annotation_path: StrPath | None = None,
    fold: int = 1,
    train: bool | None = None,
    **video: Any,
) -> Source:
    """51 actions; splits train and test of folds 1 to 3."""
    root, lists, split = _layout(
        request, annotation_path, train, ("videos", "hmdb51_org"), "testTrainMulti_7030_splits"
    )
    ending = f"_test_split{one_of('fold', fold, (1, 2, 3))}.txt"
    paths, names = sorted(lists.glob(f"[!.]*{ending}")), []
    if not paths:
        raise SourceError(f"{lists} holds no *{ending}.")
    for path in paths:
        for number, (*name, tag) in text.rows(path):
            if tag not in ("0", "1", "2") or not name:
                raise SourceError(f"{path}, line {number}, must hold a file name and 0, 1 or 2.")
            if tag == ("1" if split == "train" else "2"):
                names.append(f"{path.name.removesuffix(ending)}/{' '.join(name)}")
    return _by_list(root, split, names, lists, paths, fold, settings(**video))


def _layout(
    request: Request,
    given: StrPath | None,
    train: bool | None,
    folders: Sequence[str],
    lists_name: str,
) -> tuple[Path, Path, str]:
    """The videos' folder, the lists' folder, and the split."""
    split = layouts.train_or_test(request, train)
    top = request.existing_root()
    root = next((top / name for name in folders if (top / name).is_dir()), top)
    candidates = [top / lists_name, top.parent / lists_name]
    if given:
        candidates = [Path(given).expanduser(), top / given]
    lists = next(filter(Path.is_dir, candidates), None)
    if lists is None:
        raise SourceError(
            f"{request.name}'s split lists are not in {candidates[0]}; pass annotation_path=."
        )
    return root, lists.absolute(), split


def _by_list(
    root: Path,
    split: str,
    names: list[str],
    lists: Path,
    paths: list[Path],
    fold: int,
    how: VideoSettings,
) -> Source:
    """A split's listed videos. As in torchvision, the classes are the existing folders."""
    classes = [normalized(name) for name in trees.subfolders(root) if root / name != lists]
    labels = _SORTED.labels(classes)
    spelled = {os.path.relpath(on_disk(root / name), root) for name in names}
    ordered = sorted(spelled, key=lambda name: name.split("/"))
    videos = [(name, labels.get(normalized(name.partition("/")[0]), -1)) for name in ordered]
    return source_of(root, split, videos, names_by_label(labels), how, paths, fold=fold)


def _kinetics_table(path: Path) -> dict[str, str]:
    """Each video's file name with its class, spelled as torchvision names the folders."""
    table = delimited.read(path, ["youtubeid"])
    video, start, end = map(table.column, ("youtube_id", "time_start", "time_end"))
    listed, spelling = {}, str.maketrans(" ", "_", "'()")
    for number, cells in table.rows:
        times = text.integers([cells[start], cells[end]], 2, f"{path}, line {number},")
        label = cells[table.column("label")] if "label" in table.titles else ""
        listed[f"{cells[video]}_{times[0]:06d}_{times[1]:06d}.mp4"] = label.translate(spelling)
    return listed
