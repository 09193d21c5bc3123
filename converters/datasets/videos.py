"""Videos in class folders, and what all converters of videos share."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_pipes.converters.annotations import integers
from dali_pipes.converters.datasets.folder import (
    checked_labels,
    classified,
    split_folder,
    training_classes,
)
from dali_pipes.converters.discovery import trees
from dali_pipes.converters.discovery.classes import (
    ClassMap,
    Labelling,
    class_names,
    names_by_label,
)
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats.names import VIDEO_EXTENSIONS, is_video_name
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import (
    Contents,
    Request,
    Sample,
    Source,
    VideoInput,
    VideoSettings,
)
from dali_pipes.errors import (
    OptionError,
    SourceError,
    listing,
    one_of,
    positive_number,
    whole_number,
)
from dali_pipes.fields import Field
from dali_pipes.video.tracks import need_pyav


def settings(
    *,
    codec: str = "jpeg",
    frame_rate: float | None = None,
    audio: bool = True,
    sample_rate: int | None = None,
) -> VideoSettings:
    """The options that all video converters share."""
    need_pyav("Reading videos")
    if codec == "source" and frame_rate is not None:
        raise OptionError(
            "codec='source' keeps every frame, so it takes frame_rate=None; pass the rate to the "
            "Loader."
        )
    return VideoSettings(
        one_of("codec", codec, ("jpeg", "source", "h264", "vp9")),
        positive_number("frame_rate", frame_rate),
        bool(audio),
        None if sample_rate is None else whole_number("sample_rate", sample_rate),
    )


def with_settings(converter: Callable[..., Source]) -> Callable[..., Source]:
    """Tell the catalog that the converter's `**video` takes the options of `settings`."""
    vars(converter)["more_options"] = settings
    return converter


@with_settings
def video_folder(
    request: Request,
    *,
    class_map: ClassMap | None = None,
    class_order: str | None = None,
    unlabelled: bool = False,
    **video: Any,
) -> Source:
    """Videos in one folder a class."""
    root, split = split_folder(request.existing_root(), request.split)
    labelling = Labelling.of(class_map, class_order, unlabelled)
    return in_folders(root, split, labelling, settings(**video))


def source_of(
    root: Path,
    split: str | None,
    videos: Sequence[tuple[str, int]],
    names: Mapping[int, str],
    how: VideoSettings,
    lists: Collection[Path] = (),
    remarks: Tally | None = None,
    **reuse_key: Any,
) -> Source:
    """`videos` are file names below `root`, with their labels."""
    fields = {"label": Field("label", class_names(names))}
    listed = [(VideoInput(str(on_disk(root / name))), {"label": label}) for name, label in videos]
    return videos_source(root, split, fields, listed, how, lists, remarks, **reuse_key)


def videos_source(
    root: Path,
    split: str | None,
    fields: Mapping[str, Field],
    videos: Sequence[tuple[VideoInput, Mapping[str, object]]],
    how: VideoSettings,
    lists: Collection[Path] = (),
    remarks: Tally | None = None,
    main: Sequence[str] = (),
    **reuse_key: Any,
) -> Source:
    """A source of videos with their targets, of which the `main` ones are the default."""
    present, absent = list[Sample](), list[Sample]()
    for video, targets in videos:
        sample = Sample(video.path.removeprefix(f"{root}/"), video, targets)
        if os.path.exists(video.path):
            present.append(sample)
        else:
            absent.append(sample)
    if not present:
        what = "no videos"
        if absent:
            what = f"none of the {len(absent):,} listed videos, such as {absent[0].name}"
        raise SourceError(
            f"{root} holds {what} (files that end in {listing(VIDEO_EXTENSIONS, 5)}); folders of "
            "images convert as 'frame-folder'."
        )
    classes = fields["label"].classes if "label" in fields else ()
    if how.audio:
        keeps_packets = how.codec in ("source", "h264") and how.sample_rate is None
        sound = Field("coded_audio" if keeps_packets else "audio")
        fields = {**fields, "audio": sound, "sample_rate": integers()}
    contents = Contents(
        fields,
        present,
        length=len(present),
        target=main,
        video=how,
        left_out=[(sample.name, "it is listed, but the file is not there") for sample in absent],
        remarks=remarks or Tally(),
    )
    files = [*(file for sample in present for file in sample.image.files), *lists]
    reuse_key = {**how._asdict(), "classes": classes, **reuse_key}
    return Source(root, split, files, lambda _: contents, reuse_key)


def in_class_folders(
    root: Path,
    split: str | None,
    labelling: Labelling,
    how: VideoSettings,
    tree: trees.Tree,
    video_of: Callable[[str], VideoInput],
    **reuse_key: Any,
) -> Source:
    """The tree's entries are videos, which `video_of` gives by name."""
    training = training_classes(root)
    tree, _, objection = classified(tree, root, labelling, training, videos=True)
    labels = (
        labelling.labels(tree.folders, training)
        if objection
        else checked_labels(tree, root, labelling, training)
    )
    videos = [
        (video_of(name), {"label": labels[folders[0]] if folders else -1})
        for name, folders, _ in tree.entries
        if not folders or folders[0] in labels
    ]
    fields = {"label": Field("label", class_names(names_by_label(labels)))}
    left_out = Tally.of_files(entry.name for entry in tree.others)
    reuse_key |= labelling.reuse_key
    found = videos_source(root, split, fields, videos, how, (), left_out, **reuse_key)
    return replace(found, objection=objection)


def in_folders(root: Path, split: str | None, labelling: Labelling, how: VideoSettings) -> Source:
    if not root.is_dir():
        raise SourceError(f"{root} is a file, not a folder of videos.")
    tree = trees.walk(root, is_video_name)
    return in_class_folders(root, split, labelling, how, tree, lambda n: VideoInput(str(root / n)))
