"""Erasing random boxes."""

import functools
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
from dali_pipes.transforms.geometry import first_fit, random_extents
from dali_pipes.transforms.pixels import Inputs, Pixels, within

if TYPE_CHECKING:
    from dali_pipes.graph.stage import Plan

_NOISE_STARTS = 1 << 20


@dataclass(frozen=True)
class RandomErasing(Pixels):
    """With probability `p`, fill a random box with `value`.

    `value` is in the units that the loader would deliver at that point. `"random"` is normal
    noise for each pixel, and `"colour"` one such draw for each channel. As in timm, up to
    `max_count` boxes share the area. `inplace` has no effect.
    """

    _takes = "reals"
    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: Any = 0.0
    inplace: bool = False
    max_count: int = 1

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)
        arguments.count(self, "max_count", 1)
        self._set(scale=arguments.interval(self, "scale", 0, 1), ratio=arguments.ratios(self))
        if not (isinstance(self.value, str) and self.value in ("random", "colour")):
            if not arguments.numbers(self.value):
                raise self._refuse("value", "'random', 'colour', or numbers")
            self._set(value=arguments.numbers(self.value))

    def _form(self, form: Form) -> Form:
        if not isinstance(self.value, str):
            arguments.per_channel(self, "value", self.value, form.channels)
        elif form.white != 1:
            raise OptionError(
                f"RandomErasing(value={self.value!r}) draws normal noise, which dtype=torch.uint8 "
                "cannot hold; use a float dtype, or a number."
            )
        return form

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        count, channels = len(random), form.channels
        counts = random.chance(self.p) * random.integers(1, self.max_count + 1)
        (rows,) = np.nonzero(counts)  # only these samples draw boxes
        random, sizes, counts = random._among(rows), batch.sizes[rows], counts[rows]

        def for_all(values: np.ndarray) -> np.ndarray:
            whole = np.zeros((count, *values.shape[1:]), values.dtype)
            whole[rows] = values
            return whole

        feeds: dict[str, Any] = {}
        for box in range(self.max_count):
            tried = random_extents(random, sizes.prod(1) / counts, self.scale, self.ratio)
            extents, found = first_fit(tried, tried < sizes[:, None])
            chosen = found & (box < counts) & extents.all(1)
            extents = np.where(chosen[:, None], extents, 1)
            corners = random.integers(0, sizes - extents + 1, (2,))
            own: dict[str, Any] = {"chosen": for_all(chosen)}
            if self.value == "random":
                own["anchors"] = for_all(np.stack([np.zeros_like(corners), corners], 1))
                own["size"] = batch.sizes
                shapes = np.insert(extents, 2, channels, 1)
                starts, lengths = random.integers(0, _NOISE_STARTS), shapes.prod(1)
                own |= {"start": for_all(starts), "end": for_all(starts + lengths)}
                own["shape"] = for_all(shapes)
                noise = _noise(int(lengths.max(initial=0)) // _NOISE_STARTS + 2)
                own["noise"] = np.broadcast_to(noise, (count, len(noise)))
            else:
                own["corner"], own["extent"] = (for_all(x.astype("f4")) for x in (corners, extents))
                if self.value == "colour":
                    own["colour"] = for_all(random.normal(shape=(channels,)))
            feeds |= within(str(box), own)
        return feeds

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        for box in range(self.max_count):
            own = inputs._within(str(box))
            images = own.where("chosen", images, functools.partial(self._erase, own))
        return images

    def _erase(self, inputs: Inputs, images: DataNode) -> DataNode:
        if self.value == "random":
            noise = inputs["noise"][inputs["start"] : inputs["end"]]
            noise = fn.reshape(inputs._graph.to_device(noise), shape=inputs["shape"], layout="HWC")
            return fn.multi_paste(
                images, noise, out_anchors=inputs["anchors"], output_size=inputs["size"]
            )
        if self.value == "colour":
            fill = inputs["colour"]
        else:
            values = arguments.per_channel(self, "value", self.value, inputs.channels)
            fill = [value / inputs._form.white for value in values]
        return fn.erase(
            images,
            anchor=inputs["corner"],
            shape=inputs["extent"],
            axis_names="HW",
            fill_value=fill,
        )


@functools.lru_cache(maxsize=2)
def _noise(blocks: int) -> np.ndarray:
    """Boxes get stretches of one fixed sequence, since the host could not draw noise fast enough.

    A longer sequence starts with the same numbers.
    """
    return np.random.RandomState(0).standard_normal(blocks * _NOISE_STARTS).astype(np.float32)
