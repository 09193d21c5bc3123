"""The targets of MixUp and CutMix."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from dali_pipes.errors import OptionError
from dali_pipes.fields import Kind
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir.ops import Mix
from dali_pipes.store import DataSource, kind_in


def blended(kinds: Sequence[Kind], mix: Mix, source: DataSource, transformed: bool) -> set[str]:
    """The names of the targets to blend. Raises where one would silently miss its image."""
    told = [kind_in(source, name) for name in mix.fields or ()]
    if unfit := [kind for kind in told if not kind.can_mix]:
        raise OptionError(
            f"MixUp and CutMix blend labels and arrays, which {unfit[0].name!r} is not."
        )
    names = {kind.name for kind in kinds if _is_label(kind, source, mix)}
    names |= {kind.name for kind in told} & {kind.name for kind in kinds}
    if transformed and not names:
        raise OptionError(
            "MixUp and CutMix cannot tell how to mix what target_transform gives; add the labels "
            "with store.with_columns, and ask for them as the target."
        )
    for kind in kinds if mix.fields is None else ():
        is_id = kind.can_mix and kind.field.dtype != "float32" and not kind.field.shape
        beside_sound = source.images.is_video and is_id  # the sample rate
        if not (kind.name in names or kind.is_metadata or (is_id and names) or beside_sound):
            advice = f"fields=[{kind.name!r}] to blend it, or " * kind.can_mix
            raise OptionError(
                f"MixUp and CutMix would mix the images but not {kind.name!r}; give them "
                f"{advice}fields=[] to leave it as it is."
            )
    return names


def _is_label(kind: Kind, source: DataSource, mix: Mix) -> bool:
    """A class, flags for classes or, unless `fields` decides, numbers that are the main target."""
    field = kind.field
    main = kind.name in source.default_target and (field.shape or field.dtype == "float32")
    return kind.can_mix and bool(kind.is_class or field.classes or (main and mix.fields is None))


def softened(
    labels: Any, batch: BatchParams, mix: Mix, source: DataSource, kind: Kind
) -> torch.Tensor:
    """Blended floats. Classes become probabilities, also in a batch that nothing acted on."""
    if not isinstance(labels, torch.Tensor) or (labels.ndim > 2 and kind.is_class):
        raise OptionError("MixUp and CutMix need target_transform to give a label or a vector.")
    if labels.ndim == 1 and kind.is_class:
        count = mix.num_classes or len(kind.field.classes) or _label_count(source, kind.stem)
        if (outside := (labels < 0) | (labels >= count) | (labels % 1 != 0)).any():
            place = int(outside.int().argmax())
            raise OptionError(
                f"{source.filename(batch.sample_rows[place])} has the label {labels[place]}, but "
                f"mixing needs 0..{count - 1}; set num_classes, or leave it out with indices=."
            )
        labels = torch.zeros(len(labels), count).scatter_(1, labels.long()[:, None], 1)
    smoothing = mix.label_smoothing * (labels.ndim == 2 and _is_label(kind, source, mix))
    soft: torch.Tensor = labels.float() * (1 - smoothing) + smoothing / labels.shape[-1]
    for kept in batch.mix_shares:
        soft = soft * kept + soft.roll(1, 0) * (1 - kept)
    return soft


@functools.lru_cache(maxsize=1)
def _label_count(source: DataSource, field: str) -> int:
    return int(source.read_column(field).max()) + 1
