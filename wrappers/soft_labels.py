"""The targets of MixUp and CutMix."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from dali_pipes.errors import OptionError
from dali_pipes.graph.stage import Plan
from dali_pipes.store.reader import Store
from dali_pipes.transforms.mixing import Mixer


def softened(
    labels: Any, plan: Plan, mixers: Sequence[Mixer], store: Store, field: str
) -> torch.Tensor:
    """`B×classes` probabilities, also for a batch that no mixing transform happened to act on."""
    if not isinstance(labels, torch.Tensor) or labels.ndim not in (1, 2):
        raise OptionError("MixUp and CutMix need target_transform to give a label or a vector.")
    if labels.ndim == 1 and store.fields[field].kind == "label":
        count = mixers[0].num_classes or _class_count(store, field)
        if (outside := (labels < 0) | (labels >= count) | (labels % 1 != 0)).any():
            place = int(outside.int().argmax())
            raise OptionError(
                f"{store.filename(plan.sample_rows[place])} has the label {labels[place]}, but "
                f"mixing needs 0..{count - 1}; set num_classes, or leave it out with indices=."
            )
        labels = torch.zeros(len(labels), count).scatter_(1, labels.long()[:, None], 1)
    smoothing = mixers[0].label_smoothing * (labels.ndim == 2)
    soft: torch.Tensor = labels.float() * (1 - smoothing) + smoothing / labels.shape[-1]
    for kept in plan.kept:
        soft = soft * kept + soft.roll(1, 0) * (1 - kept)
    return soft


@functools.lru_cache(maxsize=1)
def _class_count(store: Store, field: str) -> int:
    return len(store.fields[field].classes) or int(store._column(field).max()) + 1
