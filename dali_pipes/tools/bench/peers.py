"""ImageNet training in FFCV, TurboLoader and SPDL, which are optional."""

import math
import random
import tarfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from dali_pipes.tools.bench.dataloaders import Sample
from dali_pipes.tools.bench.race_setup import Batch, Epoch, Race
from dali_pipes.tools.bench.workloads import CROP_AREA, CROP_RATIO, CROP_SIDE, MEAN, STD

_MEAN, _STD = 255 * np.array(MEAN), 255 * np.array(STD)


def ffcv(race: Race) -> Epoch:
    """From FFCV's own file: JPEGs of quality 90 at full size. Its batches are channels-last."""
    from ffcv import transforms
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption

    images = [
        RandomResizedCropRGBImageDecoder((CROP_SIDE,) * 2, CROP_AREA, CROP_RATIO),
        transforms.RandomHorizontalFlip(),
    ]
    labels = [IntDecoder(), transforms.ToTensor(), transforms.Squeeze()]
    if race.device.type == "cpu":
        images.append(transforms.NormalizeImage(_MEAN, _STD, np.float32))
        images += [transforms.ToTensor(), transforms.ToTorchImage()]
    else:  # where FFCV's own normalization would need CuPy
        images += [transforms.ToTensor(), transforms.ToDevice(race.device)]
        images += [transforms.ToTorchImage(), _Normalize(race.device)]
        labels.append(transforms.ToDevice(race.device))
    loader: Epoch = Loader(
        _ffcv_file(race),
        race.work.batch_size,
        race.cores,
        order=OrderOption.RANDOM,
        indices=race.rows,
        pipelines={"image": images, "label": labels},
        drop_last=False,
    )
    return loader


def _ffcv_file(race: Race) -> str:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter
    from torchvision.datasets import ImageFolder

    path = race.scratch / "photos.beton"
    if not race.conversion:
        start = time.perf_counter()
        fields = {"image": RGBImageField("jpg", jpeg_quality=90), "label": IntField()}
        writer = DatasetWriter(str(path), fields, page_size=2**21, num_workers=race.cores)
        writer.from_indexed_dataset(ImageFolder(race.root))
        race.conversion["conversion_seconds"] = time.perf_counter() - start
        race.conversion["store_bytes"] = path.stat().st_size
    return str(path)


class TurboLoader:
    """From a tar of the original files, and without antialiasing: its default, and its fastest.

    It takes no list of rows. So a small set of files stands in the tar many times over, and an
    epoch of the race is as many passes over that tar as it takes.
    """

    def __init__(self, race: Race) -> None:
        import turboloader

        self.race, self.passes = race, 0
        files = race.files()[: max(len(race.store), 64 * race.work.batch_size)]
        self.labels = torch.tensor([label for _, label in files])
        path = race.scratch / f"photos-{len(files)}.tar"
        with tarfile.open(path, "w", dereference=True) as tar:
            for number, (file, _) in enumerate(files):
                tar.add(file, f"{number:08}.jpg")
        self.loader = turboloader.DataLoader(
            str(path),
            race.work.batch_size,
            race.cores,
            shuffle=True,
            transform=turboloader.ImageNetNormalize(),
            image_size=CROP_SIDE,
            output_format="pytorch",
            train_aug=True,
            pin_memory=race.device.type == "cuda",
        )

    def __iter__(self) -> Iterator[Batch]:
        left, device = len(self.race.rows), self.race.device
        while left:
            self.loader.set_epoch(self.passes)
            self.passes += 1
            for images, details in self.loader:
                labels = self.labels[torch.as_tensor(details["indices"])[:left]]
                yield torch.as_tensor(images)[:left].to(device), labels.to(device)
                left -= len(labels)
                if not left:
                    return


@dataclass(frozen=True)
class Spdl:
    """FFmpeg decodes, crops, scales and flips each file, on one thread a core."""

    race: Race

    def __iter__(self) -> Iterator[Batch]:
        from spdl.pipeline import PipelineBuilder

        race, files = self.race, self.race.files()
        random.shuffle(files)
        torch.set_num_threads(1)  # as in a DataLoader's workers: the pipeline fills the cores
        pipeline = (
            PipelineBuilder()
            .add_source(files)
            .pipe(self._decode, concurrency=race.cores)
            .aggregate(race.work.batch_size)
            .pipe(self._collate)
            .add_sink(2)
            .build(num_threads=race.cores + 1, max_failures=0)
        )
        with pipeline.auto_stop():
            yield from pipeline

    def _decode(self, sample: tuple[str, int]) -> Sample:
        import spdl.io

        packets = spdl.io.demux_image(sample[0])
        filters = [
            "crop={}:{}:{}:{}".format(*_random_crop(packets.width, packets.height)),
            f"scale={CROP_SIDE}:{CROP_SIDE}:flags=bilinear",
            "format=rgb24",
        ]
        if random.getrandbits(1):
            filters.append("hflip")
        return spdl.io.decode_packets(packets, ",".join(filters)), sample[1]

    def _collate(self, samples: list[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
        import spdl.io

        frames, labels = zip(*samples, strict=True)
        images = spdl.io.to_torch(spdl.io.convert_frames(list(frames))).to(self.race.device)
        normalized = _Normalize(self.race.device)(images.permute(0, 3, 1, 2).contiguous())
        return normalized, torch.tensor(labels, device=self.race.device)


class _Normalize(torch.nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.mean, self.std = (
            torch.tensor(values, dtype=torch.float32, device=device).view(3, 1, 1)
            for values in (_MEAN, _STD)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.float().sub_(self.mean).div_(self.std)


def _random_crop(width: int, height: int) -> tuple[int, int, int, int]:
    """The (width, height, left, top) of a `RandomResizedCrop`, without torch's cost a call."""
    for _ in range(10):
        area = width * height * random.uniform(*CROP_AREA)
        ratio = math.exp(random.uniform(*map(math.log, CROP_RATIO)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 1 < across <= width and 1 < down <= height:
            return across, down, random.randint(0, width - across), random.randint(0, height - down)
    side = min(width, height)
    return side, side, (width - side) // 2, (height - side) // 2
