"""The targets of MixUp and CutMix."""

import functools
from typing import Any

import torch

from dali_pipes.errors import OptionError
from dali_pipes.fields import Kind
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir.ops import Mix
from dali_pipes.store import DataSource


def softened(
    labels: Any, batch: BatchParams, mix: Mix, source: DataSource, kind: Kind
) -> torch.Tensor:
    """`B×classes` probabilities, also for a batch that no mixing transform happened to act on."""
    if not isinstance(labels, torch.Tensor) or labels.ndim not in (1, 2):
        raise OptionError("MixUp and CutMix need target_transform to give a label or a vector.")
    if labels.ndim == 1 and kind.is_class:
        count = mix.num_classes or len(kind.field.classes) or _label_count(source, kind.name)
        if (outside := (labels < 0) | (labels >= count) | (labels % 1 != 0)).any():
            place = int(outside.int().argmax())
            raise OptionError(
                f"{source.filename(batch.sample_rows[place])} has the label {labels[place]}, but "
                f"mixing needs 0..{count - 1}; set num_classes, or leave it out with indices=."
            )
        labels = torch.zeros(len(labels), count).scatter_(1, labels.long()[:, None], 1)
    smoothing = mix.label_smoothing * (labels.ndim == 2)
    soft: torch.Tensor = labels.float() * (1 - smoothing) + smoothing / labels.shape[-1]
    for kept in batch.mix_shares:
        soft = soft * kept + soft.roll(1, 0) * (1 - kept)
    return soft


@functools.lru_cache(maxsize=1)
def _label_count(source: DataSource, field: str) -> int:
    return int(source.read_column(field).max()) + 1
