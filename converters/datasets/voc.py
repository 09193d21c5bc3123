"""Pascal VOC, and SBD, which annotates more of its images."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from dali_pipes.converters.annotations import integers, objects_field, read_mask
from dali_pipes.converters.discovery import layouts, splits
from dali_pipes.converters.discovery.classes import (
    class_names,
    names_by_label,
    normalized,
    read_class_map,
)
from dali_pipes.converters.discovery.downloads import Download, obtain
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import mat, text
from dali_pipes.converters.formats.names import is_image_name
from dali_pipes.converters.source import Request, Source
from dali_pipes.errors import SourceError, listing, one_of
from dali_pipes.fields import Field, Size

CLASSES = (
    *("__background__", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat"),
    *("chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant"),
    *("sheep", "sofa", "train", "tvmonitor"),
)
LABELS = {name: label for label, name in enumerate(CLASSES)}
_FLAGS = ("difficult", "truncated", "occluded")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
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


def voc_detection(
    request: Request, *, year: Any = "2012", image_set: str | None = None, class_map: Any = None
) -> Source:
    """Objects of 20 classes, or anyone's data in VOC's XML format."""
    root, split, names = _listed(request, year, image_set, "Main")
    labels = LABELS if class_map is None else read_class_map(class_map)
    files = [on_disk(root / "Annotations" / f"{name}.xml") for name in names]
    field = field_for(labels, any(path.exists() for path in files) or not _is_test(split))
    samples = [
        (layouts.image_file(root / "JPEGImages", name), partial(_read_objects, path, labels))
        for name, path in zip(names, files, strict=True)
    ]
    reuse_key: dict[str, Any] = {"year": str(year), "class_map": labels}
    return layouts.files_source(root, split, {"objects": field}, samples, files, **reuse_key)


def voc_segmentation(
    request: Request, *, year: Any = "2012", image_set: str | None = None
) -> Source:
    """Masks of 21 classes, with 255 for void."""
    root, split, names = _listed(request, year, image_set, "Segmentation")
    files = [on_disk(root / "SegmentationClass" / f"{name}.png") for name in names]
    field = Field("mask", CLASSES, any(path.exists() for path in files) or not _is_test(split))
    samples = [
        (layouts.image_file(root / "JPEGImages", name), partial(_read_mask, path))
        for name, path in zip(names, files, strict=True)
    ]
    return layouts.files_source(root, split, {"mask": field}, samples, files, year=str(year))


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
        (layouts.image_file(root / "img", name), partial(_read_sbd, file))
        for name, file in zip(names, files, strict=True)
    ]
    return layouts.files_source(root, split, SBD_FIELDS, samples, files, target)


def field_for(labels: Mapping[str, int], annotated: bool = True) -> Field:
    names = class_names(names_by_label(labels))
    return objects_field(names, annotated, **dict.fromkeys(_FLAGS, integers()))


def objects_of(
    entries: Sequence[Mapping[str, Any]], labels: Mapping[str, int], path: Path
) -> dict[str, Any]:
    """`entries` are the `<object>` elements as nested dicts of text."""
    rows: dict[str, list[Any]] = {key: [] for key in ("boxes", "labels", *_FLAGS)}
    for number, entry in enumerate(entries, 1):
        where = f"{path}, object {number},"
        name = normalized(str(entry.get("name", "")).strip())
        if (label := labels.get(name, labels.get(name.lower()))) is None:
            raise SourceError(
                f"{where} has the class {name!r}, which is not among {listing(labels, 4)}; "
                "pass class_map= for other classes"
            )
        box = entry.get("bndbox")
        given = [box.get(key) for key in _CORNERS] if isinstance(box, Mapping) else []
        rows["boxes"].append(text.numbers(given, 4, f"{where} bndbox,"))
        rows["labels"].append(label)
        for flag in _FLAGS:
            word = str(entry.get(flag) or "0").strip().lower()
            value = {"true": "1", "false": "0", "unspecified": "0"}.get(word, word)
            rows[flag] += text.integers([value], 1, f"{where} {flag},")
    return {"objects": {**rows, "image_id": layouts.id_in(path.stem)}}


def _is_test(split: str) -> bool:
    return splits.canonical(split) == "test"


def _listed(
    request: Request, year: Any, image_set: str | None, task: str
) -> tuple[Path, str, list[str]]:
    """The year's folder, the split, and the names that its list holds."""
    year = one_of("year", str(year), [key for key in DOWNLOADS if len(key) == 4])
    wanted = layouts.renamed_split(request, "image_set", image_set)
    key = "2007-test" if year == "2007" and _is_test(wanted or "") else year
    inside = f"{'TrainVal/' * (year == '2011')}VOCdevkit/VOC{year}"
    # 2007's two archives fill one folder, so a download is decided by the split's own list.
    own_list = f"ImageSets/{task}/{'trainval' if key == year else 'test'}.txt"
    root = layouts.locate(
        request, inside, own_list if request.download else "JPEGImages", [DOWNLOADS[key]]
    )
    folder = root / "ImageSets" / task
    if not folder.is_dir() and wanted is None:  # as labelling tools export it
        kind, pattern = (
            ("Annotations", "*.xml") if task == "Main" else ("SegmentationClass", "*.png")
        )
        return root, "train", sorted(path.stem for path in (root / kind).glob(f"[!.]{pattern}"))
    by_class = [
        f"{name}_{split}" for name in CLASSES for split in ("train", "val", "trainval", "test")
    ]
    split, path = layouts.listed_split(wanted, folder, by_class)
    lines = [line.replace("\\", "/") for _, line in text.lines(text.read(path), path)]
    return root, split, [Path(line).stem if is_image_name(line) else line for line in lines]


def _as_dict(element: Element) -> Any:
    return {child.tag: _as_dict(child) for child in element} or (element.text or "").strip()


def _read_objects(path: Path, labels: Mapping[str, int], size: Size) -> dict[str, Any]:
    entries = [_as_dict(element) or {} for element in text.parse_xml(path).findall("object")]
    return objects_of([e if isinstance(e, dict) else {} for e in entries], labels, path)


def _read_mask(path: Path, size: Size) -> dict[str, Any]:
    return {"mask": read_mask(path)}


def _read_sbd(path: Path, size: Size) -> dict[str, Any]:
    record = mat.load(text.read(path), path, ["GTcls"], "get SBD's cls folder again")["GTcls"]
    try:
        outlines = [cell.toarray() for cell in record["Boundaries"][0, 0].ravel()]
        return {"mask": record["Segmentation"][0, 0], "boundaries": outlines}
    except (AttributeError, IndexError, ValueError) as error:
        raise SourceError(f"{path}, GTcls, lacks Segmentation or Boundaries: {error}") from None
