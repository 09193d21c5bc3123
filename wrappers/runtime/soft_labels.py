"""The targets of MixUp and CutMix."""

import functools
from collections.abc import Sequence

import torch

from dali_pipes.errors import OptionError
from dali_pipes.fields import Kind
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir.ops import Mix
from dali_pipes.store import DataSource, kind_in


def targets_to_blend(
    kinds: Sequence[Kind], mix: Mix, source: DataSource, has_target_transform: bool
) -> set[str]:
    """The names of the targets to blend. Raises where one would silently miss its image."""
    requested = mix.fields or ()
    named_by_user = set()
    for name in requested:
        kind = kind_in(source, name)
        if not kind.can_mix:
            raise OptionError(
                f"MixUp and CutMix blend labels and arrays, which {kind.name!r} is not."
            )
        named_by_user.add(kind.name)
    names = {
        kind.name for kind in kinds if kind.name in named_by_user or _is_label(kind, source, mix)
    }
    if has_target_transform and not names:
        raise OptionError(
            "MixUp and CutMix cannot tell how to mix what target_transform gives; add the labels "
            "with store.with_columns, and ask for them as the target."
        )
    if mix.fields is None:
        # Beside a label, a whole number is taken for an id. Beside a video it is the sample rate.
        allows_ids = bool(names) or source.images.is_video
        for kind in kinds:
            if kind.name not in names:
                _check_can_stay(kind, allows_ids)
    return names


def _check_can_stay(kind: Kind, allows_ids: bool) -> None:
    """Refuse to leave a target unmixed, unless it only tells about its sample."""
    is_id = kind.can_mix and kind.field.dtype != "float32" and not kind.field.shape
    if kind.is_metadata or (is_id and allows_ids):
        return
    advice = "fields=[] to leave it as it is"
    if kind.can_mix:
        advice = f"fields=[{kind.name!r}] to blend it, or {advice}"
    raise OptionError(
        f"MixUp and CutMix would mix the images but not {kind.name!r}; give them {advice}."
    )


def _is_label(kind: Kind, source: DataSource, mix: Mix) -> bool:
    """A class, flags for classes or, unless `fields` decides, numbers that are the main target."""
    if not kind.can_mix:
        return False
    if kind.is_class or kind.field.classes:
        return True
    holds_numbers = bool(kind.field.shape) or kind.field.dtype == "float32"
    return holds_numbers and kind.name in source.default_target and mix.fields is None


def softened(
    labels: object, batch: BatchParams, mix: Mix, source: DataSource, kind: Kind
) -> torch.Tensor:
    """Blended floats. Classes become probabilities, also in a batch that nothing acted on."""
    if not isinstance(labels, torch.Tensor) or (labels.ndim > 2 and kind.is_class):
        raise OptionError("MixUp and CutMix need target_transform to give a label or a vector.")
    if labels.ndim == 1 and kind.is_class:
        count = _class_count(mix, source, kind)
        outside = (labels < 0) | (labels >= count) | (labels % 1 != 0)
        if outside.any():
            first = int(outside.int().argmax())
            raise OptionError(
                f"{source.filename(batch.sample_rows[first])} has the label {labels[first]}, but "
                f"mixing needs 0..{count - 1}; set num_classes, or leave it out with indices=."
            )
        labels = torch.zeros(len(labels), count).scatter_(1, labels.long()[:, None], 1)
    holds_classes = labels.ndim == 2 and _is_label(kind, source, mix)
    smoothing = mix.label_smoothing if holds_classes else 0.0
    soft: torch.Tensor = labels.float() * (1 - smoothing) + smoothing / labels.shape[-1]
    for kept in batch.mix_shares:
        soft = soft * kept + soft.roll(1, 0) * (1 - kept)
    return soft


def _class_count(mix: Mix, source: DataSource, kind: Kind) -> int:
    if mix.num_classes:
        return mix.num_classes
    if kind.field.classes:
        return len(kind.field.classes)
    return _label_count(source, kind.stem)


@functools.lru_cache(maxsize=1)
def _label_count(source: DataSource, field: str) -> int:
    return int(source.read_column(field).max()) + 1
