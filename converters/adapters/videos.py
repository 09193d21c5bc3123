"""Converting torchvision's video datasets, whose items are clips of the videos that get stored."""

import os
from pathlib import Path
from typing import Any

from dali_pipes.converters.adapters import unwrap
from dali_pipes.converters.adapters.torchvision_sets import ancestor, is_stock
from dali_pipes.converters.adapters.unwrap import UserDataset
from dali_pipes.converters.datasets import videos
from dali_pipes.converters.source import Source
from dali_pipes.errors import OptionError

_CLASSES = dict.fromkeys(("UCF101", "HMDB51", "Kinetics"))


def is_video(dataset: object) -> bool:
    return any(ancestor(part, _CLASSES) for part, _ in unwrap.inner_datasets(dataset))


def from_video_object(dataset: UserDataset, **options: Any) -> Source:
    cls = ancestor(dataset, _CLASSES)
    if cls is None or not is_stock(dataset, cls):
        raise OptionError(
            f"This {type(dataset).__name__} picks or changes clips, but a store holds whole "
            "videos; convert torchvision's own object, and choose with the Loader's indices=."
        )
    how = videos.settings(**{"frame_rate": dataset.video_clips.frame_rate, **options})
    root = Path(os.path.abspath(getattr(dataset, "split_folder", dataset.root)))
    labels = dict(dataset.samples)
    listed = [
        (os.path.relpath(path, root), labels[path]) for path in dataset.video_clips.video_paths
    ]
    return videos.source_of(root, None, listed, dict(enumerate(dataset.classes)), how)
