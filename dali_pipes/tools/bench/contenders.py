"""The loaders that race. Iterating one gives an epoch of `(images, labels)` on the device."""

from collections.abc import Callable

import torch

from dali_pipes.tools.bench import dataloaders, peers, raw_dali
from dali_pipes.tools.bench.python_work import PYTHON_WORK, Photos
from dali_pipes.tools.bench.race_setup import Epoch, Race
from dali_pipes.tools.bench.workloads import (
    BASELINE,
    BLUR_SIDE,
    BLUR_SIGMA,
    LIMIT,
    MEAN,
    OURS,
    STD,
    Workload,
    simclr_colours,
)


def our_recipe(work: Workload) -> list[object]:
    from dali_pipes import transforms as T

    if work.python:
        return [PYTHON_WORK[work.python].recipe()]
    if work.timm:
        return list(T.from_timm(**work.timm))
    recipe = [getattr(T, name)(*arguments) for name, arguments in work.transforms]
    if work.simclr:
        view = [*recipe, *simclr_colours(T, T.GaussianBlur(BLUR_SIDE, BLUR_SIGMA))]
        recipe = [T.Views(view, view)]
    if work.views:
        recipe.append(T.Views([], *([T.AugMix()] for _ in range(work.views))))
    if work.normalize:
        recipe.append(T.Normalize(MEAN, STD))
    return recipe


def ours(race: Race) -> Epoch:
    from dali_pipes.wrappers.loader import Loader

    work = race.work
    data: object = race.store
    if work.python and (live_image := PYTHON_WORK[work.python].live_image):
        paths, labels = race.store.filenames(absolute=True), race.store.labels.tolist()
        data = Photos(list(zip(paths, labels, strict=True)), live_image)
    return Loader(
        data,
        work.batch_size,
        train=work.train,
        transforms=our_recipe(work),
        target_keys=work.target_keys,
        indices=race.rows,
        device=race.device,
        dtype=getattr(torch, work.dtype),
        num_threads=race.cores,
    )


CONTENDERS: dict[str, Callable[[Race], Epoch]] = {
    OURS: ours,
    BASELINE: dataloaders.usual,
    "dataloader-v2": dataloaders.on_tensors,
    "ffcv": peers.ffcv,
    "turboloader": peers.TurboLoader,
    "spdl": peers.Spdl,
    "torchcodec": dataloaders.with_torchcodec,
    "raw-dali": raw_dali.by_hand,
    LIMIT: raw_dali.decoding,
}
