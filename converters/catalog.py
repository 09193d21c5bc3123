"""The datasets that convert by name."""

import difflib
import inspect
from collections.abc import Callable, Mapping

from dali_pipes.converters.datasets import (
    action_sets,
    caltech,
    captioned_folder,
    celeba,
    cifar,
    cityscapes,
    coco,
    dota,
    folder,
    frame_folders,
    gtsrb,
    imagenet,
    kitti,
    labelme,
    mask_folder,
    mnist,
    paired_folders,
    pets,
    svhn,
    table,
    video_table,
    videos,
    voc,
    webdataset,
    widerface,
    yolo,
)
from dali_pipes.converters.source import Source
from dali_pipes.errors import OptionError, listing

#: Takes a `Request`, and its own options as keyword-only arguments. The first line of its
#: docstring is what `dali-pipes list` shows.
Converter = Callable[..., Source]

CATALOG: dict[str, Converter] = {
    "caltech101": caltech.caltech101,
    "caltech256": caltech.caltech256,
    "captioned-folder": captioned_folder.captioned_folder,
    "celeba": celeba.celeba,
    "cifar10": cifar.cifar10,
    "cifar100": cifar.cifar100,
    "cityscapes": cityscapes.cityscapes,
    "coco": coco.coco,
    "coco-captions": coco.coco_captions,
    "coco-panoptic": coco.coco_panoptic,
    "csv": table.csv,
    "dota": dota.dota,
    "emnist": mnist.emnist,
    "fashion-mnist": mnist.fashion_mnist,
    "folder": folder.folder,
    "frame-folder": frame_folders.frame_folder,
    "gtsrb": gtsrb.gtsrb,
    "hmdb51": action_sets.hmdb51,
    "imagenet": imagenet.imagenet,
    "jsonl": table.csv,
    "kinetics": action_sets.kinetics,
    "kitti": kitti.kitti,
    "labelme": labelme.labelme,
    "lvis": coco.coco,
    "mask-folder": mask_folder.mask_folder,
    "mnist": mnist.mnist,
    "oxford-pets": pets.oxford_pets,
    "pairs": paired_folders.pairs,
    "parquet": table.csv,
    "sbd": voc.sbd,
    "svhn": svhn.svhn,
    "tar": folder.tar,
    "ucf101": action_sets.ucf101,
    "video-folder": videos.video_folder,
    "video-table": video_table.video_table,
    "voc-detection": voc.voc_detection,
    "voc-segmentation": voc.voc_segmentation,
    "webdataset": webdataset.webdataset,
    "widerface": widerface.widerface,
    "yolo": yolo.yolo,
    "zip": folder.tar,
}


def lookup(name: str) -> str:
    """The catalog's spelling of a name."""
    spellings = {_letters(known): known for known in CATALOG}
    if _letters(name) in spellings:
        return spellings[_letters(name)]
    close = difflib.get_close_matches(name.lower(), CATALOG, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise OptionError(
        f"There is no dataset named {name!r}.{hint} The catalog has {listing(CATALOG, 100)}. "
        "A path goes in root=, after the name of its layout: 'folder' for a folder a class, 'csv', "
        "'yolo', 'coco', 'voc-detection', 'labelme' or 'mask-folder'."
    )


def defaults(converter: Callable[..., object]) -> dict[str, object]:
    """A converter's own options."""
    options = {
        name: parameter.default
        for name, parameter in inspect.signature(converter).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    if more_options := getattr(converter, "more_options", None):
        options |= defaults(more_options)
    return options


def check_options(
    name: str, converter: Callable[..., object], options: Mapping[str, object]
) -> None:
    known = defaults(converter)
    if unknown := [option for option in options if option not in known]:
        takes = f"its own options are {listing(known, 100)}" if known else "it has no options"
        raise OptionError(f"{name} has no option {listing(map(repr, unknown))}; {takes}.")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
