"""The device for which a recipe is compiled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    """`gpu` chooses the operators that suit a GPU. The decoder's settings are the `Loader`'s.

    A `simulated` graph has the GPU's operators but runs them on the CPU, so that tests can check
    its arithmetic without a GPU.
    """

    gpu: bool = False
    hw_decoder_load: float | None = None
    region_decoding: bool = True
    simulated: bool = False

    @property
    def device(self) -> str:
        """Where the pixels are, by DALI's name for it."""
        return "gpu" if self.gpu and not self.simulated else "cpu"
