"""Transforms of colours and sharpness."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.transforms import arguments, kernels
from dali_pipes.transforms.base import Form
from dali_pipes.transforms.layers import define_one, plan_one
from dali_pipes.transforms.pixels import Inputs, Pixels, within

if TYPE_CHECKING:
    from dali_pipes.graph.stage import Plan

_JITTERS = {"brightness": 1, "contrast": 1, "saturation": 1, "hue": 0}  # and what changes nothing


@dataclass(frozen=True)
class ColorJitter(Pixels):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order."""

    brightness: float | Sequence[float] | None = None
    contrast: float | Sequence[float] | None = None
    saturation: float | Sequence[float] | None = None
    hue: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name, neutral in _JITTERS.items():
            if getattr(self, name) is not None:
                low, high = (-0.5, 0.5) if name == "hue" else (0, math.inf)
                span = arguments.around(self, name, neutral, low, high)
                self._set(**{name: None if span == (neutral, neutral) else span})

    def _names(self, channels: int) -> list[str]:
        return kernels.useful([name for name in _JITTERS if getattr(self, name)], channels)

    def _slots(self, channels: int) -> list[str]:
        """Kernels in a row, among which every order can be found, such as `a b a c a b a`.

        Each name stands between two copies of the slots before it. `_names` lists the cheap
        kernels first, so the dearest one is in the graph only once.
        """
        slots: list[str] = []
        for name in self._names(channels):
            slots = [*slots, name, *slots]
        return slots

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        names = self._names(form.channels)
        low, high = np.reshape([getattr(self, name) for name in names], (-1, 2)).T
        times = random.uniform(shape=(len(names),))  # sorted, they give a sample's order
        values = random.uniform(low, high, (len(names),))
        taken = {}
        for i, name in enumerate(names):  # to the right of each dearer kernel that comes earlier
            earlier = times[:, i + 1 :] < times[:, i : i + 1]
            taken[name] = 2**i - 1 + earlier @ 2 ** np.arange(i + 1, len(names))
        feeds: dict[str, Any] = {}
        for slot, name in enumerate(self._slots(form.channels)):
            own = plan_one(name, taken[name] == slot, values[:, names.index(name)], batch, form)
            feeds |= within(str(slot), own)
        return feeds

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        for slot, name in enumerate(self._slots(inputs.channels)):
            images = define_one(name, images, inputs._within(str(slot)))
        return images


@dataclass(frozen=True)
class Grayscale(Pixels):
    """Convert to gray, with one channel or three equal ones."""

    num_output_channels: int = 1

    def __post_init__(self) -> None:
        arguments.choice(self, "num_output_channels", (1, 3))

    def _form(self, form: Form) -> Form:
        return replace(form, channels=self.num_output_channels)

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        return kernels.gray(images, inputs.channels, self.num_output_channels)


@dataclass(frozen=True)
class RGB(Pixels):
    """Give gray images three channels."""

    def _form(self, form: Form) -> Form:
        return replace(form, channels=3)

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        return images if inputs.channels == 3 else kernels.gray(images, 1, 3)


@dataclass(frozen=True)
class RandomGrayscale(Pixels):
    """Convert to gray with probability `p`, and keep the number of channels."""

    p: float = 0.1

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        return {"chosen": random.chance(self.p)}

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        if inputs.channels == 1:
            return images
        return inputs.where("chosen", images, lambda chosen: kernels.gray(chosen, 3, 3))


@dataclass(frozen=True)
class RandomSolarize(Pixels):
    """With probability `p`, invert every value from `threshold` up."""

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number(self, "threshold", 0, 256)
        arguments.number(self, "p", 0, 1)

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        values = np.full(len(random), arguments.levels([self.threshold])[0])
        return plan_one("solarize", random.chance(self.p), values, batch, form)

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        return define_one("solarize", images, inputs)


@dataclass(frozen=True)
class GaussianBlur(Pixels):
    """Blur with a random `sigma`. `kernel_size` is odd: one number, or (width, height)."""

    _takes = "any"
    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        self._set(kernel_size=arguments.size(self, "kernel_size"))
        if not all(side % 2 for side in arguments.size(self, "kernel_size")):
            raise self._refuse("kernel_size", "odd numbers")
        if len(sigma := arguments.numbers(self.sigma)) == 1:
            self._set(sigma=sigma * 2)
        self._set(sigma=arguments.interval(self, "sigma", 1e-6))

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        low, high = arguments.numbers(self.sigma)
        sigma = random.uniform(low, high, (1,))
        weights = []
        for side in arguments.size(self, "kernel_size"):
            reach = min(side // 2, math.ceil(4 * high))  # further out, the weights are below 1e-4
            bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
            weights.append(bell / bell.sum(1, keepdims=True))
        return kernels.separable_feeds(*weights)

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        return kernels.separable(images, inputs, "reflect_101")
