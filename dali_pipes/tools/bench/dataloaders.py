"""torchvision's datasets and transforms in a `DataLoader`, with one persistent worker a core."""

import contextlib
import functools
import itertools
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset

from dali_pipes.tools.bench.python_work import Photos, blurred, whole_item
from dali_pipes.tools.bench.race_setup import Batch, Epoch, Race
from dali_pipes.tools.bench.workloads import MEAN, STD, simclr_colours
from dali_pipes.wrappers.runtime.transfer import map_tensors

#: An image, or several views of it, and its target.
Sample: TypeAlias = tuple[object, object]
ImageTransform: TypeAlias = Callable[[Image.Image], torch.Tensor]


def usual(race: Race) -> Epoch:
    makers: dict[str, Callable[[Race], Dataset[Sample]]] = {
        "coco": _wrapped_for_v2,
        "cityscapes": _wrapped_for_v2,
        "video-folder": _Seeking,
    }
    if any(name == "Mosaic" for name, _ in race.work.transforms):
        from dali_pipes.tools.bench import opencv_yolo

        kind = opencv_yolo.PastedMosaics if race.work.target_keys else opencv_yolo.Mosaics
        return _loaded(kind(race), race, opencv_yolo.collate)
    return _loaded(makers.get(race.work.dataset, _with_pillow_transforms)(race), race)


def on_tensors(race: Race) -> Epoch:
    """Without Pillow: torchvision decodes, and its v2 transforms work on uint8 tensors."""
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = [getattr(v2, name)(*arguments) for name, arguments in race.work.transforms]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    decode = functools.partial(io.decode_image, mode="RGB")
    return _loaded(datasets.ImageFolder(race.root, v2.Compose(steps), loader=decode), race)


def with_torchcodec(race: Race) -> Epoch:
    return _loaded(_TorchCodec(race), race)


def _loaded(
    dataset: Dataset[Sample], race: Race, collate: Callable[[list[Sample]], Batch] | None = None
) -> Epoch:
    if collate is None and race.work.dataset == "coco":
        collate = _as_lists
    loader = DataLoader(
        Subset(dataset, race.rows.tolist()),
        race.work.batch_size,
        shuffle=race.work.train,
        num_workers=race.cores,
        collate_fn=collate,
        persistent_workers=True,
        pin_memory=race.device.type == "cuda",
    )
    return _Moved(loader, race.device)


def _wrapped_for_v2(race: Race) -> Dataset[Sample]:
    """The recipe of torchvision's reference scripts: geometry on PIL images, then floats."""
    from torchvision import datasets, tv_tensors
    from torchvision.transforms import v2

    work = race.work
    steps = [getattr(v2, name)(*arguments) for name, arguments in work.transforms]
    types = {tv_tensors.Image: torch.float32, "others": None}
    if work.dataset == "cityscapes":
        types[tv_tensors.Mask] = torch.int64
    steps += [v2.ToImage(), v2.ToDtype(types, scale=True)]
    if work.normalize:
        steps.append(v2.Normalize(MEAN, STD))
    recipe = v2.Compose([*steps, v2.ToPureTensor()])
    if work.dataset == "cityscapes":
        dataset = datasets.Cityscapes(race.root, target_type="semantic", transforms=recipe)
        return datasets.wrap_dataset_for_transforms_v2(dataset)
    with contextlib.redirect_stdout(None):
        annotations = race.root / "annotations/instances_val2017.json"
        dataset = datasets.CocoDetection(race.root / "val2017", annotations, transforms=recipe)
    keys = ("boxes", "labels", "image_id", *(work.target_keys or ()))
    return datasets.wrap_dataset_for_transforms_v2(dataset, keys)


def _as_lists(samples: list[Sample]) -> list[list[object]]:
    return [list(part) for part in zip(*samples, strict=True)]


def _with_pillow_transforms(race: Race) -> Dataset[Sample]:
    from torchvision import datasets, transforms

    work = race.work
    if work.python:
        return Photos(datasets.ImageFolder(race.root).samples, whole_item(work.python))
    if work.timm:
        from timm.data.transforms_factory import create_transform

        return datasets.ImageFolder(race.root, create_transform(**work.timm))
    steps = [getattr(transforms, name)(*arguments) for name, arguments in work.transforms]
    ending = [transforms.ToTensor()]
    if work.normalize:
        ending.append(transforms.Normalize(MEAN, STD))
    if work.simclr:
        view = transforms.Compose([*steps, *simclr_colours(transforms, blurred), *ending])
        return datasets.ImageFolder(race.root, functools.partial(_twice, view))
    if work.views:
        ending = [_Views(transforms.AugMix(), transforms.Compose(ending), work.views)]
    if work.dataset == "emnist":
        transform = transforms.Compose([_upright, *steps, *ending])
        return datasets.EMNIST(race.root, work.options["variant"], transform=transform)
    kind = datasets.ImageFolder if work.dataset == "folder" else _Cifar
    return kind(race.root, transforms.Compose([*steps, *ending]))


@dataclass(frozen=True)
class _Moved:
    batches: Epoch
    device: torch.device

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.batches:
            yield map_tensors(batch, lambda tensor: tensor.to(self.device, non_blocking=True))


@dataclass(frozen=True)
class _Views:
    augment: Callable[[Image.Image], Image.Image]
    finish: ImageTransform
    count: int

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        views = [image, *(self.augment(image) for _ in range(self.count))]
        return [self.finish(view) for view in views]


class _Seeking(Dataset[Sample]):
    """Random clips of 16 frames, which PyAV decodes from the key frame before each."""

    def __init__(self, race: Race) -> None:
        from torchvision.transforms import v2

        store = race.store
        self.paths, self.labels = store.filenames(absolute=True), store.labels.tolist()
        steps = [getattr(v2, name)(*arguments) for name, arguments in race.work.transforms]
        self.transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        import av

        from dali_pipes.converters.writing.video_reading import ANY_METADATA

        with av.open(self.paths[index], **ANY_METADATA) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1  # the workers already fill the cores
            start = random.randint(0, max(stream.frames - 18, 0)) / stream.average_rate
            container.seek(int(start / stream.time_base), stream=stream)
            wanted = itertools.dropwhile(lambda f: f.time < start, container.decode(stream))
            to_rgb = functools.partial(_reformatter(os.getpid()).reformat, format="rgb24")
            frames = [to_rgb(frame).to_ndarray() for frame in itertools.islice(wanted, 16)]
        clip = torch.from_numpy(np.stack(frames + frames[-1:] * (16 - len(frames))))
        return self.transform(clip.permute(0, 3, 1, 2)), self.labels[index]


class _TorchCodec(_Seeking):
    """The same clips, in TorchCodec's fastest mode, which does not scan the file."""

    def __getitem__(self, index: int) -> Sample:
        from torchcodec.decoders import VideoDecoder

        video = VideoDecoder(self.paths[index], seek_mode="approximate", num_ffmpeg_threads=1)
        start = random.randint(0, max(len(video) - 18, 0))
        return self.transform(video[start : start + 16]), self.labels[index]


class _Cifar(Dataset[Sample]):
    """Samples as `torchvision.datasets.CIFAR10` gives them, which takes only the real files."""

    def __init__(self, root: Path, transform: ImageTransform) -> None:
        files = [np.fromfile(path, np.uint8) for path in sorted(root.glob("data_batch_*.bin"))]
        records = np.concatenate(files).reshape(-1, 3073)
        self.images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()
        self.labels, self.transform = records[:, 0].tolist(), transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def _twice(transform: ImageTransform, image: Image.Image) -> list[torch.Tensor]:
    return [transform(image), transform(image)]


def _upright(image: Image.Image) -> Image.Image:
    return image.transpose(Image.Transpose.TRANSPOSE)


@functools.cache
def _reformatter(process: int) -> Any:
    """One for each worker. PyAV's own hangs after a fork, if the parent has used it."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()
