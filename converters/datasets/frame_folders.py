"""Videos that have been extracted to folders of numbered images."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dali_pipes.converters.datasets import videos
from dali_pipes.converters.datasets.folder import split_folder
from dali_pipes.converters.discovery import trees
from dali_pipes.converters.discovery.classes import ClassMap, Labelling, natural_key
from dali_pipes.converters.formats.names import is_image_name
from dali_pipes.converters.source import Request, Source, Span, VideoInput, VideoSettings
from dali_pipes.errors import OptionError, SourceError, listing, positive_number

#: What FFmpeg assumes for images.
FPS = 25


@videos.with_settings
def frame_folder(
    request: Request,
    *,
    fps: float = FPS,
    pattern: str = "*",
    class_map: ClassMap | None = None,
    class_order: str | None = None,
    unlabelled: bool = False,
    **video: Any,
) -> Source:
    """One folder of numbered images a video, in one folder a class."""
    root, split = split_folder(request.existing_root(), request.split)
    if not root.is_dir():
        raise SourceError(f"{root} is a file, not a folder of folders of frames.")
    how, tree = videos.settings(**{"audio": False, **video}), trees.walk(root, is_frame(pattern))
    names, entries = defaultdict(list), {}
    for name, folders, _ in tree.entries:
        folder, file = os.path.split(name)
        names[folder].append(file)
        is_in_class_folder = "/" in folder
        classes_above = folders if is_in_class_folder else ()
        entries[folder] = trees.Entry(folder, classes_above, Span(str(root / folder)))
    # Images beside folders of frames, such as thumbnails, are no video.
    above = {"", *map(os.path.dirname, entries)}
    loose = [entry for entry in tree.entries if os.path.dirname(entry.name) in above]
    kept = [entry for folder, entry in entries.items() if folder not in above]
    if not kept:
        raise SourceError(f"{root} holds no folder with images that match {pattern!r}.")
    classes = tree.folders if any(entry.folders for entry in kept) else set()
    classes = classes - {entry.name for entry in kept}
    return videos.in_class_folders(
        root,
        split,
        Labelling.of(class_map, class_order, unlabelled),
        how,
        trees.Tree(kept, classes, [*tree.others, *loose]),
        lambda folder: video_of(root / folder, names[folder], fps, how),
        fps=fps,
    )


def is_frame(pattern: str) -> Callable[[str], bool]:
    return lambda name: is_image_name(name) and fnmatchcase(name, pattern)


def video_of(folder: Path, names: Iterable[str], fps: float, how: VideoSettings) -> VideoInput:
    """The frames go by their numbers, so `2.jpg` comes before `10.jpg`."""
    if how.codec == "source":
        raise OptionError(
            f"{folder} holds images, not packets; codec='jpeg' keeps JPEG files as they are."
        )
    frames = sorted(names, key=natural_key)
    series = {re.sub(r"\d+", "*", os.path.splitext(name)[0]) for name in frames}
    if len(series) > 1:
        raise SourceError(
            f"{folder} holds several series of images ({listing(sorted(series), 4)}); choose one "
            "with pattern=."
        )
    if len({os.path.splitext(name)[0] for name in frames}) < len(frames):
        raise SourceError(f"{folder} holds frames in several formats; choose one with pattern=.")
    return VideoInput(str(folder), frames=frames, fps=positive_number("fps", fps) or FPS)
