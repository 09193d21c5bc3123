"""Images that each have their caption in a text file of the same name."""

import os
from functools import partial
from pathlib import Path

from dali_pipes.converters.datasets.folder import split_folder
from dali_pipes.converters.discovery import layouts, trees
from dali_pipes.converters.discovery.classes import normalized
from dali_pipes.converters.formats import text
from dali_pipes.converters.remarks import REMARKS, Tally
from dali_pipes.converters.source import Request, SampleTargets, Source
from dali_pipes.errors import SourceError, one_of
from dali_pipes.fields import Field, Size


def captioned_folder(request: Request, *, exif: str = "apply") -> Source:
    """Images beside their captions, as x.jpg and x.txt, in any subfolders."""
    root = request.existing_root()
    if not root.is_dir():
        raise SourceError(f"{root} is a file, not a folder; for a tar, convert as 'webdataset'.")
    root, split = split_folder(root, request.split)
    tree = trees.walk(root, request.is_image)
    others = [entry.name for entry in tree.others]
    texts: dict[str, str] = {}
    for name in others:
        if name.lower().endswith(".txt") and texts.setdefault(_stem(name), name) != name:
            raise SourceError(f"{root / name} and {texts[_stem(name)]} have one name; remove one.")

    samples: list[tuple[Path, object]] = []
    used: dict[str, None] = {}
    for entry in tree.entries:
        # Some tools write x.jpg.txt.
        caption = texts.get(normalized(entry.name)) or texts.get(_stem(entry.name))
        if caption is None:
            samples.append((root / entry.name, SourceError("it has no .txt file beside it")))
        else:
            samples.append((root / entry.name, partial(_read, root / caption)))
            used[caption] = None
    if not used:
        raise SourceError(f"{root} holds no image with a .txt file of the same name beside it.")
    return layouts.files_source(
        root,
        split,
        {"caption": Field("text")},
        samples,
        [root / name for name in used],
        remarks=Tally.of_files(name for name in others if name not in used),
        exif=one_of("exif", exif, ("apply", "ignore")),
    )


def _stem(name: str) -> str:
    return normalized(os.path.splitext(name)[0])


def _read(path: Path, size: Size) -> SampleTargets:
    lines = text.decode(text.read(path), path).strip().splitlines()
    return {"caption": "\n".join(lines), REMARKS: [] if lines else ["empty caption"]}
