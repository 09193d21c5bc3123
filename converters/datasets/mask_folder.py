"""Images in one folder, and their masks in another."""

import os
import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from dali_pipes.aliases import Keywords
from dali_pipes.converters.columns import LOOK_AHEAD
from dali_pipes.converters.discovery import layouts, pairing, trees
from dali_pipes.converters.discovery.class_folders import MASK_FOLDERS
from dali_pipes.converters.discovery.classes import (
    ClassMap,
    class_names,
    names_by_label,
    read_class_map,
)
from dali_pipes.converters.discovery.spelling import folded
from dali_pipes.converters.formats.mask_files import MaskMap, MaskReader, label_map
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Earlier, Request, Source
from dali_pipes.errors import SourceError, listing, one_of, warn
from dali_pipes.fields import Field
from dali_pipes.fields.doubts import is_blurred

_MASK_NAME = re.compile(r"[_.-](mask|seg|segmentation|label|gt)$")
#: Ends the name of one of an image's several masks.
_NUMBER = re.compile(r"[_. /-]\(?\d+\)?$")
#: Gray values from here up are made for the eye, and are hardly class ids that start there.
_VISIBLE = 40


def mask_folder(
    request: Request,
    *,
    mask_map: MaskMap | None = None,
    mask_suffix: str | None = None,
    class_map: ClassMap | None = None,
    exif: str = "apply",
) -> Source:
    """Folders `images` and `masks`, with index, palette, 0/255 or colour masks."""
    root = request.existing_root()
    if not root.is_dir():
        raise SourceError(f"{root} is a file; mask-folder takes the folder of images/ and masks/.")
    tree = trees.walk(root, request.is_image)
    names = [entry.name for entry in tree.entries]
    split, belongs = pairing.chosen_split(names or [""], request.split, root)
    images, masks, strays = _by_key(root, list(filter(belongs, names)), mask_suffix)

    reader = None if mask_map is None else MaskReader.of(mask_map)
    classes: tuple[str, ...] = ()
    lists = []
    remarks = Tally.of_files(
        entry.name for entry in tree.others if belongs(entry.name) and "/" in entry.name
    )
    _note_strays(remarks, strays, masks, root)
    class_list = root / "classes.txt"
    uses_class_list = class_map is None and class_list.is_file()
    if found := label_map(root):
        lists, classes = [found.path], tuple(found.classes)
        reader = reader or MaskReader(found.colours)
        if uses_class_list:
            remarks.add(class_list.name, [f"a second list of classes beside {found.path.name}"])
    elif uses_class_list:
        class_map = class_list
    if class_map is not None:
        classes = class_names(names_by_label(read_class_map(class_map)))

    pairs = [(image, masks[key]) for key, image in images.items() if key in masks]
    files = [mask for _, image_masks in pairs for mask in image_masks]
    options: Keywords = {"classes": classes, "exif": one_of("exif", exif, ("apply", "ignore"))}
    if reader:
        options |= reader.reuse_key

    def source(reader: MaskReader, names: tuple[str, ...]) -> Source:
        samples = [(image, reader.targets(*image_masks)) for image, image_masks in pairs]
        fields = {"mask": Field("mask", names)}
        return layouts.files_source(
            root, split, fields, samples, files + lists, remarks=remarks, **options
        )

    def read(scratch: Path) -> Contents:
        chosen = reader if reader and reader.ids else _surveyed(files)
        names = ("background", "foreground") if chosen.complete and not classes else classes
        alone = [
            (os.path.relpath(image, root), "it has no mask")
            for key, image in images.items()
            if key not in masks
        ]
        return replace(source(chosen, names).read(scratch), left_out=alone)

    whole = replace(source(MaskReader({}), classes), read=read)
    if len(files) == len(pairs):
        return whole
    firsts = [*(image for image, _ in pairs), *(image_masks[0] for _, image_masks in pairs), *lists]
    fault = "kept only one of an image's several mask files"
    return replace(whole, earlier=Earlier(fault, replace(whole, files=firsts)))


def _note_strays(
    remarks: Tally, strays: dict[str, Path], masked: Container[str], root: Path
) -> None:
    """`strays` are the masks that no image has, by key. `masked` has the keys of those with one."""
    for key, path in strays.items():
        is_further = any(key[: cut.start()] in masked for cut in re.finditer("[_. /-]", key))
        remark = "further mask files of an image" if is_further else "masks without an image"
        remarks.add(os.path.relpath(path, root), [remark])


def _by_key(
    root: Path, names: list[str], suffix: str | None
) -> tuple[dict[str, Path], dict[str, list[Path]], dict[str, Path]]:
    """The images and each one's masks, by the name that they share, and the other masks."""
    keys = set(map(pairing.key_of, names))
    usual = re.compile(f"{re.escape(folded(suffix))}$") if suffix else _MASK_NAME

    def in_mask_folder(name: str) -> bool:
        return not set(folded(name).split("/")[:-1]).isdisjoint(MASK_FOLDERS)

    def has_mask_name(name: str) -> bool:
        key = pairing.key_of(name)
        numbered = usual.search(_NUMBER.sub("", key))
        return bool(usual.search(key) or (numbered and key[: numbered.start()] in keys))

    is_mask = in_mask_folder if any(map(in_mask_folder, names)) else has_mask_name
    images = pairing.by_key(root, (name for name in names if not is_mask(name)))
    masks = pairing.by_key(root, filter(is_mask, names))
    if not images or not masks:
        raise SourceError(
            f"{root} needs a folder images and a folder masks, or masks with names such as "
            "a_mask.png. For folders elsewhere, convert as 'pairs' with fields={'mask': 'mask'}."
        )
    ending = _usual_ending(masks, images, root) if suffix is None else folded(suffix)
    owned: dict[str, list[Path]] = {}
    strays = {}
    for key, path in sorted(masks.items()):
        spellings = (
            spelling for spelling in (key, _NUMBER.sub("", key)) if spelling.endswith(ending)
        )
        owners = [spelling.removesuffix(ending) for spelling in spellings]
        if owner := next(filter(images.__contains__, owners), None):
            owned.setdefault(owner, []).append(path)
        else:
            strays[key] = path
    if not owned:
        raise SourceError(
            f"No image in {root} ({listing(images, 2)}) has a mask of its name "
            f"({listing((path.name for path in masks.values()), 2)}); pass mask_suffix=."
        )
    return images, owned, strays


def _usual_ending(masks: Iterable[str], images: dict[str, Path], root: Path) -> str:
    """What most masks add to their images' names, but for a number."""
    found = {
        (key[: cut.start()], _NUMBER.sub("", key[cut.start() :]))
        for key in masks
        for cut in re.finditer(r"[_. -]|$", key)
        if key[: cut.start()] in images
    }
    endings = Counter(ending for _, ending in sorted(found))
    best = endings.most_common(2)
    if len(best) == 2 and best[0][1] == best[1][1]:
        raise SourceError(
            f"The masks in {root} end in both {best[0][0]!r} and {best[1][0]!r}; choose with "
            "mask_suffix=."
        )
    return best[0][0] if best else ""


def _surveyed(files: list[Path]) -> MaskReader:
    """How to read masks without a `mask_map`. In a store, 255 is padding and never a class."""
    counts, drawn, binary, blurred = _survey(files)
    levels = np.flatnonzero(counts[1:255]) + 1
    if counts[255] and not len(levels):
        return MaskReader({0: 0, 255: 1}, complete=True)
    has_few_grays = counts[32:224].sum() < 0.1 * counts.sum()
    is_mostly_black_and_white = counts[255] and counts[224:255].any() and has_few_grays
    # Thin things may be blurred throughout. Unlike classes, no gray level of theirs stands out.
    has_no_common_gray = 5 * counts[1:224].max() < counts[1:].sum()
    is_soft = 2 * blurred > drawn and counts[128:].any() and has_no_common_gray
    if is_mostly_black_and_white or is_soft:
        warn(
            f"Masks such as {files[0]} are black and white with blurred edges, so the values from "
            "128 up become 1, and the rest 0; mask_map= says otherwise."
        )
        return MaskReader({value: value // 128 for value in range(256)}, complete=True)
    if counts[255] and (levels[0] >= _VISIBLE or 2 * binary >= drawn):
        proposal = {int(value): label for label, value in enumerate([*levels[:8], 255], 1)}
        raise SourceError(
            f"Masks such as {files[0]} hold {listing([*levels, 255])}, where 255 may be a class or "
            f"void; pass mask_map={proposal} or the like, or {{255: 255}} for void."
        )
    return MaskReader({})


def _survey(files: list[Path]) -> tuple[np.ndarray, int, int, int]:
    """Of some masks: each value's pixels, and how many are not empty, only 0/255, and blurred."""
    counts = np.zeros(256, int)
    errors: list[SourceError] = []
    drawn = binary = blurred = 0
    for index in np.random.default_rng(0).permutation(len(files)):
        if drawn + len(errors) >= LOOK_AHEAD:
            break
        try:
            values = MaskReader({}).read(files[index])
        except SourceError as error:
            errors.append(error)
            continue
        if values.dtype != np.uint8:
            values = values.astype(int).clip(0, 256)
        histogram = np.bincount(values.ravel(), minlength=257)[:256]
        counts += histogram
        drawn += bool(histogram[1:].any())
        binary += bool(histogram[255] and not histogram[1:255].any())
        blurred += values.ndim == 2 and is_blurred(values)
    if len(errors) > drawn:
        raise SourceError(f"{errors[0]}.")
    return counts, drawn, binary, blurred
