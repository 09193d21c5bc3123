"""Oxford-IIIT Pet: breeds, species and trimaps."""

from functools import partial
from pathlib import Path

from dali_pipes.converters.annotations import read_mask
from dali_pipes.converters.discovery import layouts, splits
from dali_pipes.converters.discovery.classes import class_names
from dali_pipes.converters.discovery.downloads import Download
from dali_pipes.converters.discovery.listed_files import image_file
from dali_pipes.converters.formats import text
from dali_pipes.converters.source import Request, SampleTargets, Source
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field, Size

_HOME = "https://www.robots.ox.ac.uk/~vgg/data/pets/data"
DOWNLOADS = [
    Download(f"{_HOME}/images.tar.gz", "md5:5c4f3ee8e5d25df40f4fd59a7f44e54c", "oxford-iiit-pet"),
    Download(
        f"{_HOME}/annotations.tar.gz", "md5:95a8c909bbe2e81eed6a22bccdf3f68f", "oxford-iiit-pet"
    ),
]
TARGETS = {"category": "label", "binary-category": "species", "segmentation": "mask"}


def oxford_pets(request: Request, *, target_types: layouts.TargetTypes = "category") -> Source:
    """37 breeds of cats and dogs, with trimaps; splits train (trainval) and test."""
    target = layouts.chosen_targets("target_types", target_types, TARGETS)
    root = layouts.locate(request, "oxford-iiit-pet", "annotations", DOWNLOADS)
    wanted = "trainval" if splits.canonical(request.split or "train") == "train" else request.split
    split, path = layouts.listed_split(wanted, root / "annotations", ["list"])
    trimaps = root / "annotations" / "trimaps"
    names, samples, files = {}, [], [path]
    for number, (name, *cells) in text.rows(path):
        if name.startswith("#"):
            continue
        breed, species, _ = text.integers(cells, 3, f"{path}, line {number},")
        if not (1 <= breed <= 37 and species in (1, 2)):
            raise SourceError(
                f"{path}, line {number}, needs a class in 1..37 and a species of 1 or 2."
            )
        names[breed - 1] = name.rpartition("_")[0].replace("_", " ").title()
        labels = {"label": breed - 1, "species": species - 1}
        targets: object = labels
        if trimaps.is_dir():
            files.append(trimaps / f"{name}.png")
            targets = partial(_with_trimap, labels, files[-1])
        samples.append((image_file(root / "images", name), targets))
    fields = fields_for(class_names(names))
    if not trimaps.is_dir():
        del fields["mask"]
    return layouts.files_source(root, split, fields, samples, files, target)


def fields_for(breeds: tuple[str, ...]) -> dict[str, Field]:
    return {
        "label": Field("label", breeds),
        "species": Field("label", ("Cat", "Dog")),
        "mask": Field("mask", ("0", "pet", "background", "border")),
    }


def _with_trimap(labels: dict[str, int], path: Path, size: Size) -> SampleTargets:
    return {**labels, "mask": read_mask(path)}
