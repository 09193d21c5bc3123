"""MixUp and CutMix, which mix each sample with the one before it in the batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.errors import OptionError
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Form
from dali_pipes.transforms.pixels import Inputs, Pixels

if TYPE_CHECKING:
    from dali_pipes.graph.stage import Plan


@dataclass(frozen=True, kw_only=True)
class Mixer(Pixels):
    """Draws once a batch, and makes labels soft. `num_classes` defaults to the store's."""

    _carries_targets = False
    alpha: float = 1.0
    num_classes: int | None = None
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        arguments.number(self, "alpha", 1e-6)
        arguments.number(self, "label_smoothing", 0, 1)
        if self.num_classes is not None:
            arguments.count(self, "num_classes", 1)

    def _form(self, form: Form) -> Form:
        if form.size is None:
            raise OptionError(
                f"{type(self).__name__} needs images of one size; crop or resize first."
            )
        return form

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        partners = np.roll(np.arange(len(random)), batch.clip_length)
        kept, feeds = self._mix(random, random.beta(self.alpha, self.alpha), batch.sizes, partners)
        if batch.active[0]:
            batch.kept.append(float(kept[0]))
        return feeds

    def _mix(
        self, random: Draws, share: np.ndarray, sizes: np.ndarray, partners: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The share of itself that each sample really keeps, and the feeds."""
        return share, {"partner": partners, "own": share, "other": 1 - share}


@dataclass(frozen=True, kw_only=True)
class MixUp(Mixer):
    """Blend pairs of images, and their labels, by a share drawn from Beta(alpha, alpha)."""

    _takes = "reals"

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        partners = fn.permute_batch(images, indices=inputs["partner"])
        return images * inputs.on_device("own") + partners * inputs.on_device("other")


@dataclass(frozen=True, kw_only=True)
class CutMix(Mixer):
    """Paste a box from another image, and blend the labels by its area."""

    _takes = "any"

    def _mix(
        self, random: Draws, share: np.ndarray, sizes: np.ndarray, partners: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Any]]:
        centres = random.integers(0, sizes, (2,))
        halves = (0.5 * np.sqrt(1 - share)[:, None] * sizes).astype(np.int64)
        corners = np.maximum(centres - halves, 0)
        extents = np.minimum(centres + halves, sizes) - corners
        return 1 - extents.prod(1) / sizes.prod(1), {
            "chosen": extents.all(1),
            "ids": np.stack([np.arange(len(sizes)), partners], 1),
            "anchors": np.stack([np.zeros_like(corners), corners], 1),
            "extents": np.stack([sizes, extents], 1),
        }

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        def paste(chosen: DataNode) -> DataNode:
            anchors = inputs["anchors"]
            return fn.multi_paste(
                chosen,
                in_ids=inputs["ids"],
                in_anchors=anchors,
                out_anchors=anchors,
                shapes=inputs["extents"],
                output_size=inputs._form.size,
            )

        return inputs.where("chosen", images, paste)
