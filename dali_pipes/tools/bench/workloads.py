"""What the benchmark measures. All sides build their transforms from the same lines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TypeAlias

from dali_pipes.aliases import Keywords

#: Transforms, as each one's class name and its arguments.
Steps: TypeAlias = Sequence[tuple[str, Sequence[object]]]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP_SIDE, CROP_AREA, CROP_RATIO = 224, (0.08, 1.0), (3 / 4, 4 / 3)
OURS, BASELINE, LIMIT = "dali-pipes", "dataloader", "decoding-alone"
#: These race only where they are installed.
OPTIONAL = ("ffcv", "turboloader", "spdl", "torchcodec")
PEERS = ("ffcv", "turboloader", "spdl", "raw-dali", "dataloader-v2", LIMIT)

_CROP_AND_FLIP: Steps = [
    ("RandomResizedCrop", [CROP_SIDE, CROP_AREA, CROP_RATIO]),
    ("RandomHorizontalFlip", []),
]
#: RandAugment and erasing, as many of timm's recipes have them.
TIMM: Keywords = {
    "input_size": CROP_SIDE,
    "is_training": True,
    "interpolation": "random",
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "re_prob": 0.25,
    "re_mode": "pixel",
}
BLUR_SIDE, BLUR_SIGMA = 23, (0.1, 2.0)
_CLIP = [("Resize", [[112, 112]])]
_DETECTION = [("RandomShortestSize", [800, 1333]), ("RandomHorizontalFlip", [])]
#: Ultralytics' defaults: a canvas of twice the side, of which a random zoom shows one side's worth.
YOLO_SIDE, YOLO_SHIFT, YOLO_ZOOM, YOLO_GAINS = 640, 0.1, (0.5, 1.5), (0.015, 0.7, 0.4)
_YOLO: Steps = [
    ("Mosaic", [2 * YOLO_SIDE]),
    ("RandomAffine", [0, [YOLO_SHIFT / 2] * 2, YOLO_ZOOM, None, "bilinear", 114]),
    ("CenterCrop", [YOLO_SIDE]),
    ("ColorJitter", [YOLO_GAINS[2], None, YOLO_GAINS[1], YOLO_GAINS[0]]),
    ("RandomHorizontalFlip", []),
]
#: The share of the samples on which a partner's objects are pasted, and how masks are shrunk.
PASTING, MASK_STRIDE = 0.5, 4
_YOLO_MASKS: Steps = [
    *_YOLO[:3],
    ("CopyPaste", [PASTING]),
    *_YOLO[3:],
    ("SanitizeBoundingBoxes", [1, 1, True]),
    ("DownscaleMasks", [MASK_STRIDE]),
]


@dataclass(frozen=True)
class Workload:
    """After the `transforms`, `views` more views get an AugMix each.

    `timm` holds arguments of timm's `create_transform`, whose recipe then takes their place.
    With `simclr` there are two views, and each has the transforms and then `simclr_colours`.
    """

    dataset: str
    batch_size: int
    transforms: Steps
    train: bool = True
    normalize: bool = True
    views: int = 0
    options: Keywords = field(default_factory=dict)
    target_keys: tuple[str, ...] | None = None
    peers: tuple[str, ...] = ()
    timm: Keywords = field(default_factory=dict)
    simclr: bool = False
    dtype: str = "float32"
    #: The entry of `PYTHON_WORK` that takes the transforms' place.
    python: str | None = None


def simclr_colours(library: ModuleType, blur: object) -> list[object]:
    """What SimCLR does after the crop and the flip. `library` is torchvision's or our own."""
    return [
        library.RandomApply([library.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
        library.RandomGrayscale(0.2),
        library.RandomApply([blur], 0.5),
    ]


def _video(**options: object) -> Workload:
    peers = ("torchcodec",) if options.get("codec") == "source" else ()
    options = {"audio": False, **options}
    return Workload("video-folder", 8, _CLIP, normalize=False, options=options, peers=peers)


WORKLOADS = {
    "imagenet-train": Workload("folder", 64, _CROP_AND_FLIP, peers=PEERS),
    "imagenet-train-q90": Workload(
        "folder", 64, _CROP_AND_FLIP, options={"quality": 90}, peers=("ffcv",)
    ),
    "imagenet-train-256": Workload("folder", 64, _CROP_AND_FLIP, options={"short_side": 256}),
    "imagenet-train-in-place": Workload("folder", 64, _CROP_AND_FLIP, options={"copy": False}),
    "imagenet-eval": Workload("folder", 64, [("Resize", [256]), ("CenterCrop", [224])], False),
    "emnist": Workload("emnist", 512, [], normalize=False, options={"variant": "balanced"}),
    "cifar": Workload("cifar10", 128, [("RandomCrop", [32, 4]), ("RandomHorizontalFlip", [])]),
    "randaugment": Workload("folder", 64, [*_CROP_AND_FLIP, ("RandAugment", [])]),
    "trivialaugment": Workload("folder", 64, [*_CROP_AND_FLIP, ("TrivialAugmentWide", [])]),
    "timm": Workload("folder", 64, [], timm=TIMM),
    "augmix-3-views": Workload("folder", 32, _CROP_AND_FLIP, views=2),
    "simclr": Workload("folder", 32, _CROP_AND_FLIP, simclr=True),
    "pillow-step": Workload("folder", 64, [], python="pillow-step"),
    "multi-crop": Workload("folder", 8, [], python="multi-crop"),
    "albumentations": Workload("folder", 64, [], python="albumentations"),
    "live-paths": Workload("folder", 64, [], python="live-paths"),
    "live-bytes": Workload("folder", 64, [], python="live-bytes"),
    "live-decoded": Workload("folder", 64, [], python="live-decoded"),
    "coco-boxes": Workload("coco", 8, _DETECTION, normalize=False, options={"split": "val"}),
    "coco-masks": Workload(
        "coco", 8, _DETECTION, normalize=False, options={"split": "val"}, target_keys=("masks",)
    ),
    "yolo": Workload("coco", 16, _YOLO, normalize=False, options={"split": "val"}, dtype="uint8"),
    "yolo-masks": Workload(
        "coco",
        16,
        _YOLO_MASKS,
        normalize=False,
        options={"split": "val"},
        target_keys=("masks",),
        dtype="uint8",
    ),
    "video-source": _video(codec="source"),
    "video-h264-128": _video(codec="h264", short_side=128),
    "video-frames": _video(),
    "video-frames-128": _video(short_side=128),
    "video-vp9": _video(codec="vp9"),
    "cityscapes": Workload(
        "cityscapes", 4, [("RandomCrop", [[512, 1024]]), ("RandomHorizontalFlip", [])]
    ),
}
