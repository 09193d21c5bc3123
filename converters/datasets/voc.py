"""Pascal VOC, and SBD, which annotates more of its images."""

import os
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from dali_pipes.converters.datasets import voc_xml
from dali_pipes.converters.discovery import layouts, pairing, splits, trees
from dali_pipes.converters.discovery.class_folders import IMAGE_FOLDERS
from dali_pipes.converters.discovery.classes import (
    ClassMap,
    read_class_map,
    with_background,
)
from dali_pipes.converters.discovery.downloads import Download, obtain
from dali_pipes.converters.discovery.listed_files import image_file
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import mask_files, mat, text
from dali_pipes.converters.formats.mask_files import MaskMap
from dali_pipes.converters.formats.names import is_image_name
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Request, SampleTargets, Source
from dali_pipes.errors import SourceError, one_of
from dali_pipes.fields import Field, Size

CLASSES = (
    "__background__", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat",
    "chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant",
    "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
LABELS = {name: label for label, name in enumerate(CLASSES)}
DOWNLOADS = {
    key: Download(
        f"https://thor.robots.ox.ac.uk/pascal/VOC/voc{key[:4]}/VOC{name}.tar", f"md5:{md5}"
    )
    for key, name, md5 in [
        ("2007", "trainval_06-Nov-2007", "c52e279531787c972589f7e41ab4ae64"),
        ("2007-test", "test_06-Nov-2007", "b6e924de25625d8de591ea690078ad9f"),
        ("2008", "trainval_14-Jul-2008", "2629fa636546599198acfcfbfcf1904a"),
        ("2009", "trainval_11-May-2009", "a3e00b113cfcfebf17e343f59da3caa1"),
        ("2010", "trainval_03-May-2010", "da459979d0c395079b5c75ee67908abb"),
        ("2011", "trainval_25-May-2011", "6c3384ef61512963050cb5d687e5bf1e"),
        ("2012", "trainval_11-May-2012", "6cd6e144f989b92b3379bac3b3de84fd"),
    ]
}
SBD_DOWNLOAD = Download(
    "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/"
    "benchmark.tgz",
    "md5:82b4d87ceb2ed10f6038a1cba92111cb",
)
SBD_NOVAL = Download(
    "https://www.cs.cornell.edu/~bharathh/train_noval.txt", "md5:79bff800c5f0b1ec6b21080a3c066722"
)
SBD_FIELDS = {
    "mask": Field("mask", CLASSES),
    "boundaries": Field("planes", CLASSES[1:], shape=(20,)),
}


#: The colour of 255 in VOC's palette.
_VOID = (224, 224, 192)


def voc_detection(
    request: Request,
    *,
    year: int | str = "2012",
    image_set: str | None = None,
    class_map: ClassMap | None = None,
    masks: bool = True,
    check_sizes: bool = True,
    exif: str | None = None,
) -> Source:
    """Objects of 20 classes, or anyone's data in VOC's XML format."""
    if _is_loose(request):
        request = replace(request, split=layouts.renamed_split(request, "image_set", image_set))
        root, split, found, everywhere, remarks = pairing.paired(request, ".xml")
        pairs = [(image or path.with_suffix(".jpg"), path) for image, path in found]
    else:
        root, split, pairs, remarks = _in_voc_layout(request, year, image_set, "Main")
        everywhere = list(root.glob("Annotations/**/[!.]*.xml"))
    labels = _labels(root, everywhere) if class_map is None else read_class_map(class_map)
    files = [path for _, path in pairs]
    annotated = any(path.exists() for path in files) or not _is_test(split)
    options = {"year": str(year), "class_map": labels, **layouts.size_options(exif, check_sizes)}
    if not masks:
        options["masks"] = False

    def source(has_masks: bool) -> Source:
        fields = {"objects": voc_xml.field_for(labels, annotated, has_masks)}
        samples = [(image, voc_xml.from_file(path, labels, has_masks)) for image, path in pairs]
        return layouts.files_source(root, split, fields, samples, files, remarks=remarks, **options)

    plain = source(False)

    def read(scratch: Path) -> Contents:
        # Without pycocotools the boxes still convert, and the polygons are named as left out.
        has_masks = masks and find_spec("pycocotools") and any(map(voc_xml.has_polygons, files))
        return (source(True) if has_masks else plain).read(scratch)

    return replace(plain, read=read)


def voc_segmentation(
    request: Request,
    *,
    year: int | str = "2012",
    image_set: str | None = None,
    mask_map: MaskMap | None = None,
    exif: str | None = None,
) -> Source:
    """Masks of 21 classes with 255 for void, or CVAT's export of colour masks."""
    root, split, pairs, remarks = _in_voc_layout(request, year, image_set, "Segmentation")
    files, reader = [path for _, path in pairs], mask_files.MaskReader({})
    classes: tuple[str, ...] = CLASSES
    annotated = any(path.exists() for path in files) or not _is_test(split)
    if found := mask_files.label_map(root):
        files, classes = [*files, found.path], tuple(found.classes)
        reader = mask_files.MaskReader({_VOID: 255, **found.colours})
    if mask_map is not None:
        reader = mask_files.MaskReader.of(mask_map)
        classes = classes if found else ()
    samples = [(image, reader.targets(path)) for image, path in pairs]
    options = {"year": str(year), **reader.reuse_key, **layouts.size_options(exif, True)}
    fields = {"mask": Field("mask", classes, annotated)}
    return layouts.files_source(root, split, fields, samples, files, remarks=remarks, **options)


def sbd(request: Request, *, image_set: str | None = None, mode: str = "segmentation") -> Source:
    """Masks and class boundaries for VOC's images; splits train, val and train_noval."""
    target = layouts.chosen_targets(
        "mode", mode, {"segmentation": "mask", "boundaries": "boundaries"}
    )
    root = layouts.locate(request, "benchmark_RELEASE/dataset", "cls", [SBD_DOWNLOAD])
    wanted = layouts.renamed_split(request, "image_set", image_set)
    if wanted == "train_noval" and not (root / "train_noval.txt").exists():
        obtain(request, SBD_NOVAL, root, f"{root} holds no train_noval.txt.")
    split, path = layouts.listed_split(wanted, root)
    names = [cells[0] for _, cells in text.rows(path)]
    files = [root / "cls" / f"{name}.mat" for name in names]
    samples = [
        (image_file(root / "img", name), partial(_read_sbd, file))
        for name, file in zip(names, files, strict=True)
    ]
    return layouts.files_source(root, split, SBD_FIELDS, samples, files, target)


def _labels(root: Path, files: list[Path]) -> dict[str, int]:
    """VOC's own where they fit, or else a label for each class of any split.

    In VOC's full layout, an unknown class beside known ones is a mistake in its own file.
    """
    found = voc_xml.classes_in(files)
    lower = {name.lower() for name in found}
    is_full = (root / "ImageSets").is_dir() and not (root / "labelmap.txt").exists()
    if lower <= LABELS.keys() or (is_full and lower & LABELS.keys()):
        return LABELS
    label_map = mask_files.label_map(root)
    listed = label_map.classes if label_map else []
    return with_background([*listed, *sorted(found)], root)


def _is_loose(request: Request) -> bool:
    """Whether the XML files lie without VOC's folders around them."""
    if request.download or not (request.root and request.root.is_dir()):
        return False
    voc_folders = ("JPEGImages", "ImageSets", "VOC20??", "VOCdevkit", "TrainVal")
    has_voc_folder = any(any(request.root.glob(name)) for name in voc_folders)
    return not has_voc_folder and any(request.root.rglob("*.[xX][mM][lL]"))


def _is_test(split: str) -> bool:
    return splits.canonical(split) == "test"


def _in_voc_layout(
    request: Request, year: int | str, image_set: str | None, task: str
) -> tuple[Path, str, list[tuple[Path, Path]], Tally]:
    """The year's folder, the split, each image with its annotation, and the images left out."""
    year = one_of("year", str(year), [key for key in DOWNLOADS if len(key) == 4])
    wanted = layouts.renamed_split(request, "image_set", image_set)
    archive = "2007-test" if year == "2007" and _is_test(wanted or "") else year
    inside = f"TrainVal/VOCdevkit/VOC{year}" if year == "2011" else f"VOCdevkit/VOC{year}"
    images = _image_folder_name(request.root)
    marker = images
    if request.download:  # 2007's two archives fill one folder, so the split's list must decide
        marker = f"ImageSets/{task}/{'trainval' if archive == year else 'test'}.txt"
    root = layouts.locate(request, inside, marker, [DOWNLOADS[archive]])

    kind, suffix = ("Annotations", ".xml") if task == "Main" else ("SegmentationClass", ".png")
    lists, unlisted = root / "ImageSets" / task, []
    if not lists.is_dir() and splits.canonical(wanted or "train") == "train":  # as tools export it
        split, names = "train", []
        if (root / kind).is_dir():
            entries = trees.walk(root / kind, lambda name: name.endswith(suffix)).entries
            names = sorted(entry.name.removesuffix(suffix) for entry in entries)
        unlisted = [root / images / entry.name for entry in trees.walk(root / images).entries]
    else:
        split, names = _listed_names(lists, wanted)
    pairs = [
        (image_file(root / images, name), on_disk(root / kind / f"{name}{suffix}"))
        for name in names
    ]
    unused = sorted(
        os.path.relpath(path, root) for path in set(unlisted) - {image for image, _ in pairs}
    )
    return root, split, pairs, Tally.of_files(unused, f"without a {suffix} file")


def _image_folder_name(root: Path | None) -> str:
    """VOC's own, unless a tool has exported the layout with another."""
    if root and (root / "ImageSets").is_dir() and not (root / "JPEGImages").exists():
        for name in trees.subfolders(root):
            if name.lower() in IMAGE_FOLDERS:
                return name
    return "JPEGImages"


def _listed_names(folder: Path, wanted: str | None) -> tuple[str, list[str]]:
    """The split, and the names of its images, from a folder of lists."""
    lists = {path.stem for path in folder.glob("[!.]*.txt")}
    split_names = ("train", "val", "trainval", "test")
    by_class = {f"{name}_{split}" for name in CLASSES for split in split_names}
    by_class |= {name for name in lists if name.endswith("_default")}
    if wanted is None and len(lists - by_class) == 1:
        (only_list,) = lists - by_class
        if not splits.is_split(only_list):  # CVAT calls it `default`
            wanted = only_list
    split, path = layouts.listed_split(wanted, folder, by_class)
    lines = [line.replace("\\", "/") for _, line in text.lines(text.read(path), path)]
    return split, [Path(line).stem if is_image_name(line) else line for line in lines]


def _read_sbd(path: Path, size: Size) -> SampleTargets:
    record = mat.load(text.read(path), path, ["GTcls"], "get SBD's cls folder again")["GTcls"]
    try:
        outlines = [cell.toarray() for cell in record["Boundaries"][0, 0].ravel()]
        return {"mask": record["Segmentation"][0, 0], "boundaries": outlines}
    except (AttributeError, IndexError, ValueError) as error:
        raise SourceError(f"{path}, GTcls, lacks Segmentation or Boundaries: {error}") from None
