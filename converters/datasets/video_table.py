"""A table of videos, or of stretches of them, with labels, captions or other columns."""

import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from dali_pipes.aliases import Keywords, StrPath
from dali_pipes.converters.datasets import frame_folders, videos
from dali_pipes.converters.discovery import listed_files, table_boxes, trees
from dali_pipes.converters.discovery.classes import ClassMap, Labelling
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.discovery.table_fields import ListedFiles, split_rows
from dali_pipes.converters.formats.delimited import ColumnChoice, ColumnName, Table
from dali_pipes.converters.source import Earlier, Request, Source, VideoInput
from dali_pipes.errors import OptionError, SourceError, listing, warn
from dali_pipes.fields import KINDS, kinds_given_as
from dali_pipes.progress import tell

#: Kinetics' `time_start` is not among them, as its published videos are cut already.
_TIMES = [
    (f"start{unit}", f"{end}{unit}")
    for unit in ("", "time", "sec", "seconds", "timestamp")
    for end in ("end", "stop")
]
_FRAMES = [
    ("startframe", "endframe"),
    ("startframe", "stopframe"),
    ("beginframe", "endframe"),
    ("beginframe", "stopframe"),
    ("framestart", "frameend"),
    ("framestart", "framestop"),
    ("firstframe", "lastframe"),
]
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+[.,]?\d*(?:[eE][-+]?\d+)?|[.,]\d+)")


@videos.with_settings
def video_table(
    request: Request,
    *,
    annotations: StrPath | None = None,
    path_column: ColumnName | None = None,
    label_column: ColumnChoice = None,
    label_separator: str | None = None,
    time_columns: Sequence[str | int] | None = None,
    class_map: ClassMap | None = None,
    class_order: str | None = None,
    missing: str | Collection[str] = (),
    fps: float = frame_folders.FPS,
    pattern: str = "*",
    **video: Any,
) -> Source:
    """A CSV, Parquet or JSON Lines table of videos, with any columns and start and end times."""
    request, how = replace(request, of_videos=True), videos.settings(**video)
    for name, kind in request.fields.items():
        if kind in kinds_given_as("file") or KINDS[kind].is_spatial:
            raise OptionError(f"fields calls {name!r} {kind}, which videos cannot have.")
    listed_in = ListedFiles(request, annotations, path_column, missing)
    root, table, labelling = listed_in.root, listed_in.table, Labelling.of(class_map, class_order)
    times = _time_columns(table, time_columns)
    counts_frames = _count_frames(table, times)
    if boxes := table_boxes.box_columns(table, None, listed_in.declared)[0]:
        titles = listing(table.names[column] for column in boxes)
        warn(
            f"{table.path} has boxes in {titles}, which are kept "
            "as numbers that transforms do not move. Move them by the target 'geometry', which is "
            "each clip's matrix. fields= with the kind 'array' for these columns ends this warning."
        )
    columns, labels, main = listed_in.main_columns(label_column, label_separator, labelling, times)
    used, taken = [listed_in.files, *labels], [*columns, "video", "audio", "sample_rate"]
    further, target = listed_in.further_columns(used, taken, main, class_order)
    columns |= further
    alias = listed_in.with_alias(columns, labels)

    @cache
    def whole(path: Path) -> VideoInput:
        if not path.is_dir():
            return VideoInput(str(path))
        names = list(filter(frame_folders.is_frame(pattern), trees.file_names(path)))
        if not names:
            raise SourceError(f"{table.path} lists {path}, in which no image matches {pattern!r}.")
        return frame_folders.video_of(path, names, fps, how)

    split, rows = split_rows(table, request.split)
    names = [table.rows[row][1][listed_in.files] for row in rows]
    paths = [root / name for name in names]
    if not any(map(os.path.isdir, paths)):
        paths = listed_files.located(names, root, table.path, split, request.is_image)
    samples = [
        (
            whole(on_disk(path))._replace(**_span(table, row, times, counts_frames)),
            {name: values[row] for name, (_, values) in columns.items()},
        )
        for row, path in zip(rows, paths, strict=True)
    ]
    fields = {name: field for name, (field, _) in columns.items()}
    reuse_key = {"file": table.path.name, "columns": used, "times": times, "fps": fps}
    reuse_key |= {"separator": label_separator, "missing": listed_in.missing, **labelling.reuse_key}
    found = videos.videos_source(
        root, split, fields, samples, how, [table.path], None, target, **reuse_key
    )
    classes = {name: field.classes for name, field in fields.items()}
    found = replace(found, label_column=alias, columns=list(fields), classes=classes)
    if not counts_frames:
        return found
    earlier = replace(found, reuse_key={**found.reuse_key, "times": times if time_columns else []})
    return replace(found, earlier=Earlier("did not cut its videos to the listed frames", earlier))


def _time_columns(table: Table, given: Sequence[str | int] | None) -> list[int]:
    is_found = given is None
    if given is None:
        given = next((pair for pair in _TIMES + _FRAMES if set(pair) <= set(table.titles)), ())
    if isinstance(given, str) or len(given) not in (0, 2):
        raise OptionError(f"time_columns is {given!r}; name the start's and the end's, or none.")
    times = list(map(table.column, given))
    if is_found and times:
        start, end = (table.names[column] for column in times)
        unit = "frames (from 0, with the last)" if _count_frames(table, times) else "seconds"
        tell(f"Videos are cut to the {unit} in {start!r} and {end!r}; time_columns=() stops it.")
    return times


def _count_frames(table: Table, times: list[int]) -> bool:
    """Whether the titles of these columns speak of frames, and not of seconds."""
    titles = [table.titles[column] for column in times]
    return bool(titles) and all(re.search("(?<!time)frame(?!time)", title) for title in titles)


def _span(table: Table, row: int, times: list[int], counts_frames: bool) -> Keywords:
    """An empty cell stands for the video's own start or end."""
    (number, cells), span = table.rows[row], {"start": 0.0, "end": math.inf}
    for name, column in zip(list(span), times, strict=False):
        if found := _TIME.fullmatch(cells[column]):
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in found.groups("0"))
            span[name] = hours * 3600 + minutes * 60 + seconds
        elif cells[column]:
            raise SourceError(
                f"{table.where(number)} has {cells[column]!r} as its {table.names[column]!r}; use "
                "seconds, a frame's number or a time such as 1:02:03.5, or pass time_columns=()."
            )
    if counts_frames:
        span["end"] += 1  # the last frame belongs to it
    if span["end"] <= span["start"]:
        raise SourceError(f"{table.where(number)} does not end after it starts.")
    return {**span, "counts_frames": counts_frames}
