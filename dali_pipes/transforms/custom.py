"""The base class for users' own transforms."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform


class Custom(Transform):
    """Subclass this for a transform written with DALI's `fn`. It must keep the images' shape.

    If it moves pixels, give it `geometry`, so that masks, boxes and points move too. If it uses a
    geometric operator but leaves every pixel in its place, set `moves_pixels = False`.

    Examples:
        >>> class RandomJpeg(T.Custom):
        ...     def draw(self, random, sizes):
        ...         return {"quality": random.integers(10, 100)}
        ...
        ...     def apply(self, images, inputs):
        ...         return fn.jpeg_compression_distortion(images, quality=inputs["quality"])
    """

    moves_pixels: ClassVar[bool | None] = None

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

    def geometry(self, params: Mapping[str, Any], sizes: np.ndarray) -> np.ndarray:
        """Give a `3×3` matrix for each sample, from (x, y, 1) in the image to where that ends up.

        Args:
            params: What `draw` gave.
            sizes: Each image's (height, width).
        """
        raise arguments.refusal(self, "geometry", "a method of your own, as it moves pixels")

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        if type(self).geometry is Custom.geometry and not self.moves_pixels:
            return [ops.Custom(self.draw, self.apply, self.moves_pixels is False)]
        warp = ops.Warp(self._inverses, "bilinear", [0.0])
        return [ops.MovingCustom(self.draw, self.apply, warp=warp)]

    def _inverses(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matrices = np.asarray(self.geometry(self.draw(random, sizes.copy()), sizes.copy()), float)
        if matrices.shape != (len(sizes), 3, 3) or not (np.abs(np.linalg.det(matrices)) > 0).all():
            raise OptionError(
                f"{type(self).__name__}.geometry must give an invertible 3×3 matrix for each of "
                f"the {len(sizes)} samples, but gave the shape {matrices.shape}."
            )
        return np.linalg.inv(matrices), sizes
