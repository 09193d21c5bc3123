"""A loader's settings, in small frozen groups that each check their own values.

`Loader` documents the fields that have the names of its arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from numbers import Real
from typing import Any

import torch

from dali_pipes.aliases import JsonObject
from dali_pipes.errors import DaliPipesError, OptionError, one_of, whole_number
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.backends.cpu import CpuBackend
from dali_pipes.graph.backends.gpu import GpuBackend
from dali_pipes.ir import ImageSpec
from dali_pipes.sampling.order import Sharding
from dali_pipes.sampling.schedule import Schedule
from dali_pipes.store import DataSource
from dali_pipes.store.stream import StreamReader
from dali_pipes.wrappers.compiler import CompiledRecipe, compile_recipe
from dali_pipes.wrappers.recipe import Recipe
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.samplers import BatchSamplerSchedule


@dataclass(frozen=True)
class Batching:
    """How an epoch is cut into the ranks' batches."""

    batch_size: int
    train: bool
    drop_last: bool
    even_batches: bool
    rank: int | None
    world_size: int | None

    def __post_init__(self) -> None:
        _check(self, "batch_size", whole_number)
        for name in ("train", "drop_last", "even_batches"):
            _check(self, name, _flag)


@dataclass(frozen=True, eq=False)
class Delivery:
    """The form in which finished batches reach the caller."""

    #: For dict batches: each key's index among the targets, or None for the image.
    output: Mapping[str, int | None] | None
    batch_transform: Callable[[Any], object] | None
    tv_tensors: bool
    output_format: str
    #: Whether a batch is `(images, *targets)`, or without targets the images, as a live item is.
    is_flat: bool = False

    def __post_init__(self) -> None:
        one_of("output_format", self.output_format, ("TCHW", "CTHW"))
        if self.batch_transform is not None and not callable(self.batch_transform):
            raise OptionError(f"batch_transform is {self.batch_transform!r:.80}; use a function.")
        if self.tv_tensors and not find_spec("torchvision"):
            raise DaliPipesError("tv_tensors=True needs torchvision; install it.")

    @property
    def channels_first(self) -> bool:
        """Whether a clip's channels come before its frames."""
        return self.output_format == "CTHW"


@dataclass(frozen=True)
class Hardware:
    """Where batches are made, and with which of the device's means."""

    device: torch.device
    num_threads: int | None = None
    prefetch: int = 2
    hw_decoder_load: float | None = None
    region_decoding: bool = True
    video_decoder: str = "auto"
    #: The highest of `ladder.PATHS` that a GPU may take.
    gpu_path: str = "kernel"
    num_workers: int | None = None

    def __post_init__(self) -> None:
        _check(self, "prefetch", whole_number)
        if self.num_threads is not None:
            _check(self, "num_threads", whole_number)
        if self.num_workers is not None:
            _check(self, "num_workers", partial(whole_number, least=0))
        if self.hw_decoder_load is not None:
            _check(self, "hw_decoder_load", _share)
        one_of("video_decoder", self.video_decoder, ("auto", "cpu"))

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def threads(self) -> int:
        return self.num_threads or devices.default_threads(self.device)

    @property
    def workers(self) -> int:
        """Python steps never run in the training process, so 0 still gives one."""
        return self.threads if self.num_workers is None else max(self.num_workers, 1)

    def backend(self) -> Backend:
        """The back end for which recipes are compiled."""
        has_stepped_down = self.on_gpu and self.gpu_path == "whole-images"
        decodes_regions = bool(self.region_decoding) and not has_stepped_down
        if not self.on_gpu or self.gpu_path == "cpu":
            return CpuBackend(decodes_regions=decodes_regions)
        return GpuBackend(
            self.hw_decoder_load,
            device="gpu" if self.device.type == "cuda" else "cpu",  # tests rehearse on the CPU
            uses_kernel=self.gpu_path == "kernel",
            decodes_regions=decodes_regions,
            uses_nvdec=self.video_decoder == "auto",
        )


@dataclass(frozen=True, eq=False)
class Config:
    """All of a loader's settings. It holds nothing that is compiled or running, so it pickles."""

    source: DataSource
    #: Those of its stores that are streamed.
    streams: Sequence[StreamReader]
    schedule: Schedule
    batching: Batching
    recipe: Recipe
    delivery: Delivery
    hardware: Hardware
    has_images_in_place: bool = False

    def with_batching(self, **changes: Any) -> "Config":
        return replace(self, batching=replace(self.batching, **changes))

    def with_recipe(self, **changes: Any) -> "Config":
        return replace(self, recipe=replace(self.recipe, **changes))

    def with_arrivals(self, arrivals: Mapping[str, ImageSpec]) -> "Config":
        """With what some Python steps have now been seen to give."""
        return self.with_recipe(arrivals={**self.recipe.arrivals, **arrivals})

    def with_hardware(self, **changes: Any) -> "Config":
        return replace(self, hardware=replace(self.hardware, **changes))

    @property
    def epochs_differ(self) -> bool:
        """False for evaluation, whose passes are meant to be alike."""
        return bool(self.batching.train or self.schedule.state()["shuffle"])

    def sharding(self) -> Sharding:
        """This rank's share. It is looked up each time, as `torch.distributed` may start later."""
        batching = self.batching
        rank, world_size = batching.rank, batching.world_size
        if shard := self.schedule.shard:
            if rank not in (None, shard[0]) or world_size not in (None, shard[1]):
                raise OptionError(
                    f"The sampler is rank {shard[0]} of {shard[1]}, but the loader was given "
                    f"rank={rank} and world_size={world_size}; leave those two out."
                )
            rank, world_size = shard
        rank, world_size = devices.rank_and_world(rank, world_size)
        return Sharding(
            batching.batch_size,
            rank,
            world_size,
            even=batching.train,
            drop_last=batching.drop_last,
            padded=batching.even_batches and world_size > 1,
        )

    def state(self) -> JsonObject:
        """What decides each epoch's samples, which a checkpoint must share to be resumed."""
        state = {"store": self.source.identity, "seed": self.recipe.seed, **self.schedule.state()}
        if self.recipe.parts:
            state |= self.recipe.parts.state()
        return state


def compile_config(config: Config) -> CompiledRecipe:
    """The recipe, compiled for the hardware."""
    return compile_recipe(config.source, config.recipe, config.hardware.backend())


def check_combination(config: Config) -> None:
    """Refuse settings of different groups that do not go together."""
    recipe, schedule = config.recipe, config.schedule
    makes_batches = isinstance(schedule, BatchSamplerSchedule)
    if config.batching.even_batches and (makes_batches or schedule.shard):
        raise OptionError("even_batches cannot fill batches that a sampler makes or shards.")
    if not config.delivery.tv_tensors:
        return
    if recipe.boxes.normalize or recipe.boxes.max_objects:
        raise OptionError("tv_tensors holds boxes in pixels, a sample at a time; drop one.")
    if recipe.targets.transform is not None:
        raise OptionError("tv_tensors cannot tell what target_transform gives; drop one.")


def _check(group: object, name: str, checked: Callable[[str, object], object]) -> None:
    """Put a field's checked value in its place, although the group is frozen."""
    object.__setattr__(group, name, checked(name, getattr(group, name)))


def _flag(name: str, value: object) -> bool:
    return bool(value)


def _share(name: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise OptionError(f"{name} is {value!r}; use a number from 0 to 1.")
    return float(value)
