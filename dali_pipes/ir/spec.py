"""What is known about the images at one point of a recipe, before any batch is loaded."""

from dataclasses import dataclass
from typing import Literal

from dali_pipes.fields import Size

#: The most pixels that a transform may make of one image. As RGB floats they take 12 GiB.
MOST_PIXELS = 2**30
HeldAs = Literal["pil", "numpy", "tensor"]


@dataclass(frozen=True)
class ImageSpec:
    channels: int
    #: The size of all images, or None where they differ.
    size: Size | None
    #: No image is lower or narrower than this.
    smallest: Size
    #: The value that white has in the loader's output: 1, or 255 for uint8.
    white: int = 1
    #: Images are uint8 at first. As floats they lie in [0, 1] until they are normalized.
    is_float: bool = False
    normalized: bool = False
    #: Whether the numbers have units of their own. They then count as normalized floats.
    dense: bool = False
    #: Whether each batch has been padded or resized to one size of its own.
    sized_by_batch: bool = False
    #: Whether the loader delivers objects with them.
    has_boxes: bool = False
    #: Whether it delivers any target that geometry must move.
    has_spatial_targets: bool = False
    #: The order of the delivered keypoints after a flip. None where the dataset does not tell it.
    flip_order: tuple[int, ...] | None = ()

    # The rest is known only from what a Python step or a live dataset gives.
    #: Whether torchvision would hold the images as PIL images or as tensors.
    held_as: HeldAs = "pil"
    #: Whether a batch whose sizes happen to agree comes as one tensor, as from a `DataLoader`.
    stacks_if_equal: bool = False
    #: Whether they are still files, which DALI must decode.
    is_encoded: bool = False
    #: Whether Python has made the final tensors, so that they only need to be collated.
    is_finished: bool = False

    @property
    def stacks(self) -> bool:
        """Whether a batch comes as one tensor."""
        return self.sized_by_batch or self.size is not None
