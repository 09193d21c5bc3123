"""CelebA: faces with attributes, identities, landmarks and boxes."""

from pathlib import Path

from dali_pipes.converters.annotations import objects_field
from dali_pipes.converters.discovery import layouts, splits
from dali_pipes.converters.formats import text
from dali_pipes.converters.source import Request, SampleTargets, Source
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field
from dali_pipes.fields.boxes import to_corners

TARGETS = {"attr": "attr", "identity": "identity", "landmarks": "landmarks", "bbox": "objects"}
MISPLACED_BOXES = (
    "CelebA's boxes describe the uncropped photos, not the aligned images; "
    "convert the folder img_celeba with aligned=False to get them."
)
_PARTS = {"train": [0], "val": [1], "test": [2], "all": [0, 1, 2]}


def celeba(
    request: Request, *, target_type: layouts.TargetTypes = "attr", aligned: bool = True
) -> Source:
    """Faces with 40 attributes, identity and five landmarks; splits train, val, test and all."""
    split = splits.choose(request.split, _PARTS, "celeba")
    target = layouts.chosen_targets("target_type", target_type, TARGETS)
    folder = "img_align_celeba" if aligned else "img_celeba"
    root = layouts.locate(
        request, "celeba", folder, "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html"
    )
    partition = root / "list_eval_partition.txt"
    landmarks = "list_landmarks_align_celeba.txt" if aligned else "list_landmarks_celeba.txt"
    # Each field's file, and how many numbers an image has in it.
    lists = {
        "attr": (root / "list_attr_celeba.txt", 40),
        "identity": (root / "identity_CelebA.txt", 1),
        "landmarks": (root / landmarks, 10),
    }
    if not aligned:
        lists["objects"] = root / "list_bbox_celeba.txt", 4
    lists = {name: (path, width) for name, (path, width) in lists.items() if path.exists()}
    tables = {name: _table(path, width) for name, (path, width) in lists.items()}

    samples = []
    _, partitions = _table(partition, 1)
    for name, (part,) in partitions.items():
        if part not in _PARTS[split]:
            continue
        targets: SampleTargets | SourceError
        if absent := [lists[key][0] for key, (_, rows) in tables.items() if name not in rows]:
            targets = SourceError(f"{absent[0]} has no line for it")
        else:
            targets = targets_of(name, {key: rows[name] for key, (_, rows) in tables.items()})
        samples.append((root / folder / name, targets))
    known = fields_for(tables["attr"][0] if "attr" in tables else [])
    return layouts.files_source(
        root / folder,
        split,
        {name: known[name] for name in tables},
        samples,
        [partition, *(path for path, _ in lists.values())],
        target,
        {"objects": MISPLACED_BOXES} if aligned else {},
        aligned=aligned,
    )


def fields_for(attributes: list[str]) -> dict[str, Field]:
    return {
        "attr": Field("array", tuple(filter(None, attributes)), dtype="int64", shape=(40,)),
        "identity": Field("label"),
        "landmarks": Field("points", shape=(5, 2)),
        "objects": objects_field(["__background__", "face"]),
    }


def targets_of(name: str, values: dict[str, list[int]]) -> SampleTargets:
    targets: SampleTargets = dict(values)
    if "attr" in values:
        targets["attr"] = [int(value > 0) for value in values["attr"]]
    if "identity" in values:
        targets["identity"] = values["identity"][0]
    if "objects" in values:
        image_id = layouts.id_in(Path(name).stem)
        targets["objects"] = {
            "boxes": to_corners(values["objects"]),
            "labels": [1],
            "image_id": image_id,
        }
    return targets


def _table(path: Path, width: int) -> tuple[list[str], dict[str, list[int]]]:
    """The column titles, and each image's numbers. The count above the titles is not trusted."""
    titles: list[str] = []
    rows: dict[str, list[int]] = {}
    for number, cells in text.rows(path):
        if rows or "." in cells[0]:
            rows[cells[0]] = text.integers(cells[1:], width, f"{path}, line {number},")
        else:
            titles = cells[-width:]
    return titles, rows
