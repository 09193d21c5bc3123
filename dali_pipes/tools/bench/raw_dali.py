"""ImageNet training as one writes it in DALI directly, on DALI's own file reader."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from dali_pipes.tools.bench.race_setup import Batch, Race
from dali_pipes.tools.bench.workloads import CROP_AREA, CROP_RATIO, CROP_SIDE, MEAN, STD

if TYPE_CHECKING:
    from nvidia.dali import Pipeline


def by_hand(race: Race) -> "_Epochs":
    return _Epochs(race, _pipeline(race, finish=True), stacks=True)


def decoding(race: Race) -> "_Epochs":
    """Decoding the random crops and nothing else, which no loader of these files can outrun."""
    return _Epochs(race, _pipeline(race, finish=False), stacks=False)


def _pipeline(race: Race, finish: bool) -> "Pipeline":
    from nvidia.dali import Pipeline, fn, types

    gpu = race.device.type == "cuda"
    paths, labels = map(list, zip(*race.files(), strict=True))
    with Pipeline(race.work.batch_size, race.cores, race.device.index) as pipeline:
        files, label = fn.readers.file(
            files=paths, labels=labels, shuffle_after_epoch=True, pad_last_batch=True
        )
        images = fn.decoders.image_random_crop(
            files,
            device="mixed" if gpu else "cpu",
            random_area=CROP_AREA,
            random_aspect_ratio=CROP_RATIO,
        )
        if finish:
            images = fn.crop_mirror_normalize(
                fn.resize(images, size=[CROP_SIDE] * 2, interp_type=types.INTERP_LINEAR),
                mean=[255 * value for value in MEAN],
                std=[255 * value for value in STD],
                mirror=fn.random.coin_flip(),
            )
        pipeline.set_outputs(images, label.gpu() if gpu else label)
    return pipeline


@dataclass(frozen=True)
class _Epochs:
    race: Race
    pipeline: "Pipeline"
    stacks: bool

    def __iter__(self) -> Iterator[Batch]:
        """The reader pads an epoch's last batch, so it is cut here."""
        for left in range(len(self.race.rows), 0, -self.race.work.batch_size):
            images, labels = self.pipeline.run()
            labels = torch.from_dlpack(labels.as_tensor())[:left, 0]
            if self.stacks:
                yield torch.from_dlpack(images.as_tensor())[:left], labels
            else:
                yield [images[i] for i in range(len(labels))], labels
