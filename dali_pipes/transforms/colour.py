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
from dali_pipes.transforms.layers import Layer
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

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        names = self._names(form.channels)
        low, high = np.reshape([getattr(self, name) for name in names], (-1, 2)).T
        order = random.uniform(shape=(len(names),)).argsort(1)
        values = np.take_along_axis(random.uniform(low, high, (len(names),)), order, 1)
        layer = Layer(names, form.channels)
        feeds: dict[str, Any] = {}
        for turn in range(len(names)):
            chosen = np.array(names)[order[:, turn]]
            feeds |= within(str(turn), layer.plan(random, chosen, values[:, turn], batch.sizes))
        return feeds

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        names = self._names(inputs.channels)
        for turn in range(len(names)):
            images = Layer(names, inputs.channels).define(images, inputs._within(str(turn)))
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
        chosen = np.where(random.chance(self.p), "solarize", "")
        values = np.full(len(chosen), arguments.levels([self.threshold])[0])
        return Layer(["solarize"], form.channels).plan(random, chosen, values, batch.sizes)

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        return Layer(["solarize"], inputs.channels).define(images, inputs)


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
