"""The base class for users' own transforms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform


class Custom(Transform):
    """Subclass this for a transform written with DALI's `fn`. It must keep the images' shape.

    Example:
        >>> class RandomJpeg(T.Custom):
        ...     def draw(self, random, sizes):
        ...         return {"quality": random.integers(10, 100)}
        ...
        ...     def apply(self, images, inputs):
        ...         return fn.jpeg_compression_distortion(images, quality=inputs["quality"])
    """

    def draw(self, random: BatchRng, sizes: np.ndarray) -> Mapping[str, Any]:
        """Give a batch's parameters by name, each with a row for each sample. Runs on the host.

        Args:
            random: The only source of random numbers that resumes exactly. It has `uniform`,
                `integers`, `chance`, `normal` and `beta`.
            sizes: Each image's (height, width).
        """
        return {}

    def apply(self, images: Any, inputs: Any) -> Any:
        """Define the DALI operators. Runs once. The result is rounded into 0..255.

        Args:
            images: A DALI node of `H×W×C` uint8 images, on the loader's device.
            inputs: What `draw` gave: `inputs[name]` for an operator's named argument, and
                `inputs.on_device(name)` for arithmetic. It also has `where` and `channels`.
        """
        raise arguments.refusal(
            self, "apply", "a method of your own that returns the changed images"
        )

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Custom(self.draw, self.apply)]
