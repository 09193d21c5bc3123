"""Making one batch of the images that Python has given.

A recipe is compiled on a guess of what each Python step gives. Where the guess turns out wrong,
`WrongGuessError` has the loader compile it again, and make that batch again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.ir import ImageSpec
from dali_pipes.wrappers.python_steps.images import Handed

#: A step's type, its size, and that it has no one size may each take a guess to learn.
_GUESSES_FOR_A_STEP = 4


class WrongGuessError(OptionError):
    """`arrivals` has what Python steps really give, by the names of their nodes."""

    def __init__(self, arrivals: Mapping[str, ImageSpec]) -> None:
        super().__init__(
            "The Python steps keep changing the type or the channels of what they give; make "
            "them return one kind of image."
        )
        self.arrivals = arrivals

    def check_count(self, guesses: int, steps: int) -> None:
        """Raise this error if one batch has taken more guesses than so many steps can need."""
        if guesses > _GUESSES_FOR_A_STEP * steps:
            raise self


def spec_of(
    images: Sequence[Handed], guess: ImageSpec, is_first_guess: bool, only_widens: bool
) -> ImageSpec:
    """What these images are like, in terms that `guess` has too if they fit it.

    With `only_widens`, other batches may hold what this one happens to lack: colours or floats.
    """
    if images[0].is_finished:
        spec = replace(_of_any_size(guess), is_finished=True, is_float=True, is_encoded=False)
        return replace(spec, stacks_if_equal=True)
    is_float = any(image.is_float for image in images)
    channels = max(image.channels for image in images)
    held_as = images[0].held_as
    if only_widens:
        is_float |= guess.is_float and not guess.is_finished
        channels, held_as = max(channels, guess.channels), guess.held_as
    has_files = guess.is_encoded or any(image.is_encoded for image in images)
    spec = replace(
        guess,
        channels=channels,
        is_float=is_float,
        normalized=guess.normalized and is_float,
        held_as=held_as,
        is_encoded=has_files and not is_float,
        is_finished=False,
    )
    sizes = {image.size for image in images}
    if guess.size is None or sizes == {guess.size}:
        return spec
    size = sizes.pop()
    if size and not sizes and is_first_guess:
        return replace(spec, size=size, smallest=size)
    return _of_any_size(spec)


def check_alike(images: Sequence[Handed], title: str, name_of: Callable[[int], str]) -> None:
    """Gray beside colour and uint8 beside floats can be evened out. Other differences cannot."""

    def traits(image: Handed) -> tuple[bool, int]:
        return image.is_finished, 3 if image.channels == 1 else image.channels

    has_floats = any(image.is_float for image in images)
    for index, image in enumerate(images):
        if traits(image) != traits(images[0]) or (image.is_encoded and has_floats):
            raise OptionError(
                f"{title} gave another kind of result for {name_of(index)} than for other samples "
                "of its batch, so they cannot be put together."
            )


def for_dali(image: Handed, spec: ImageSpec) -> np.ndarray:
    """The pixels or the file, as the pipeline for `spec` takes them."""
    pixels: np.ndarray = image.data
    if image.is_encoded:
        return pixels
    if pixels.shape[2] != spec.channels:
        pixels = pixels.repeat(spec.channels, 2)
    if spec.is_float and not image.is_float:
        pixels = pixels * np.float32(spec.white / 255)
    if spec.is_encoded:  # it stands among JPEGs, so it becomes the simplest of files
        height, width, channels = pixels.shape
        header = f"P{6 if channels == 3 else 5}\n{width} {height}\n255\n".encode()
        return np.frombuffer(header + pixels.tobytes(), np.uint8)
    return np.ascontiguousarray(pixels)


def _of_any_size(spec: ImageSpec) -> ImageSpec:
    return replace(spec, size=None, smallest=(1, 1), sized_by_batch=False)
