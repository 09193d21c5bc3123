"""`Loader`: batches of `(images, targets)` from a store."""

import copy
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from dali_pipes.errors import DaliPipesError, OptionError, one_of, whole_number
from dali_pipes.sampling import Clips, Cursor, Progress, Schedule, ShuffleSchedule, checked_rows
from dali_pipes.store import CHANNELS, DataSource, Store, as_store
from dali_pipes.transforms.compat.from_torchvision import translated
from dali_pipes.wrappers.config import GRAPH_TYPES, Config
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.prefetcher import Prefetcher
from dali_pipes.wrappers.runtime.targets import Targets
from dali_pipes.wrappers.runtime.timeline import Timeline
from dali_pipes.wrappers.samplers import SamplerSchedule
from dali_pipes.wrappers.stats import Stats


class Loader:
    """Iterating gives one epoch of `(images, targets)`, decoded and transformed by DALI.

    Args:
        store: A `Store`, or its path.
        batch_size: Samples in a batch of one rank.
        train: Shuffle, and give every rank the same number of steps. Otherwise keep the order,
            and give each sample exactly once across all ranks.
        transforms: A list of `dali_pipes.transforms`, or a torchvision `Compose`.
        target: A field name, or a tuple of names. By default the dataset's main target.
        target_keys: Further keys for the dicts of the target `objects`.
        target_transform: Called on each sample's target, as in torchvision. Its tensors are on
            the CPU on any device, and those that it returns are moved to the device.
        shuffle: Overrides what `train` says about the order.
        drop_last: Leave out a last global batch that is not full.
        sampler: Any torch sampler, in place of `shuffle`.
        indices: The store rows to use, in place of all.
        repeats: How often each sample comes in an epoch.
        seed: With the epoch, it decides the order and every random parameter.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
        dtype: float32, float16 or bfloat16 in [0, 1] until `Normalize`, or uint8 in 0..255.
        channels_last: Give batches in torch's channels-last memory format.
        mode: `"RGB"` or `"L"`. By default the store's.
        num_threads: DALI's CPU threads. By default this rank's share of the cores, and on a GPU
            at most 16.
        prefetch: How many finished batches wait for the caller.
        hw_decoder_load: The share of JPEGs that a GPU's hardware decoder takes. By default DALI's.
            At 0, a sample's pixels do not depend on its place in the batch.
        region_decoding: Decode only the part of an image that a crop keeps. Turn it off where a
            GPU's decoder fails on regions.
        rank: By default that of `torch.distributed`, when iteration starts.
        world_size: Likewise.
        ignore_index: The id with which masks are padded.
        tv_tensors: Give images, boxes, masks and points as torchvision's `tv_tensors`.
        frames_per_clip: For video; 16 by default.
        frame_stride: Take every n-th frame; 1 by default.
        step_between_clips: In evaluation, start a clip every n frames. By default they adjoin.
        clips_per_video: That many clips of each video, in evaluation evenly spaced.
        output_format: `"TCHW"`, or `"CTHW"` as torchvision's video models take it.

    Example:
        >>> recipe = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
        >>> for images, labels in dp.Loader("stores/train", 256, train=True, transforms=recipe):
        ...     loss = criterion(model(images), labels)
    """

    batch_sampler = None  # Lightning reads this from anything that has a `sampler`

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        batch_size: int = 128,
        *,
        train: bool = False,
        transforms: Any = (),
        target: str | Sequence[str] | None = None,
        target_keys: Sequence[str] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        sampler: Any = None,
        indices: Any = None,
        repeats: int = 1,
        seed: int = 0,
        device: str | int | torch.device = "auto",
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        mode: str | None = None,
        num_threads: int | None = None,
        prefetch: int = 2,
        hw_decoder_load: float | None = None,
        region_decoding: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        ignore_index: int = 255,
        tv_tensors: bool = False,
        frames_per_clip: int | None = None,
        frame_stride: int | None = None,
        step_between_clips: int | None = None,
        clips_per_video: int | None = None,
        output_format: str = "TCHW",
    ) -> None:
        self._store = source = as_store(store)
        seed = whole_number("seed", seed, None)
        clips = _clips(
            source,
            bool(train),
            frames_per_clip=frames_per_clip,
            frame_stride=frame_stride,
            step_between_clips=step_between_clips,
            clips_per_video=clips_per_video,
        )
        self._indices = None if indices is None else checked_rows("indices", indices, len(source))
        rows = (
            clips.of_videos(self._indices) if clips and self._indices is not None else self._indices
        )
        length, repeats = len(clips or source), whole_number("repeats", repeats)
        shuffles = bool(train if shuffle is None else shuffle)
        schedule: Schedule = ShuffleSchedule(length, rows, repeats, shuffles, seed)
        if sampler is not None:
            if shuffle:
                raise OptionError("sampler and shuffle=True both decide the order; drop one.")
            schedule = SamplerSchedule(sampler, length, rows, repeats, seed)
        if tv_tensors and target_transform is not None:
            raise OptionError("tv_tensors cannot tell what target_transform gives; drop one.")
        if tv_tensors and not find_spec("torchvision"):
            raise DaliPipesError("tv_tensors=True needs torchvision; install it.")
        #: The settings, frozen. It serves dali-pipes' own tools, and is not part of the API.
        self.frozen_config = Config(
            source=source,
            schedule=schedule,
            clips=clips,
            transforms=(),
            targets=Targets(source, target, target_keys, target_transform, ignore_index),
            batch_size=whole_number("batch_size", batch_size),
            train=bool(train),
            drop_last=bool(drop_last),
            seed=seed,
            rank=rank,
            world_size=world_size,
            channels=CHANNELS[one_of("mode", mode or source.images.mode, CHANNELS)],
            dtype=one_of("dtype", dtype, GRAPH_TYPES),
            channels_last=bool(channels_last),
            channels_first=one_of("output_format", output_format, ("TCHW", "CTHW")) == "CTHW",
            tv_tensors=bool(tv_tensors),
            device=devices.checked_device(device),
            num_threads=None if num_threads is None else whole_number("num_threads", num_threads),
            prefetch=whole_number("prefetch", prefetch),
            hw_decoder_load=devices.checked_decoder_load(hw_decoder_load),
            region_decoding=bool(region_decoding),
        )
        if world_size is not None or rank is None:
            self.frozen_config.sharding()
        # A sampler may leave out the images that a crop cannot fit, so they are not checked ahead.
        self._checks_sizes = sampler is None and (rows is None or len(rows) > 0)
        self._progress, self._stats, self._timeline = Progress(), Stats(), Timeline()
        self._closed = False
        self._prefetcher: Prefetcher | None = None
        self._compile(transforms)

    @property
    def store(self) -> Store:
        """The store that is read."""
        return self._store

    @property
    def batch_size(self) -> int:
        """The samples in a full batch of one rank."""
        return self.frozen_config.batch_size

    @property
    def device(self) -> torch.device:
        """Where batches arrive."""
        config = self._prefetcher.config if self._prefetcher else self.frozen_config
        return devices.with_index(config.device)

    @property
    def epoch(self) -> int:
        """The epoch that the next pass will deliver."""
        return self._progress.upcoming.epoch

    @property
    def stats(self) -> Stats:
        """Running figures, such as `samples_per_second` and `wait_fraction`."""
        return self._stats

    @property
    def sampler(self) -> Progress:
        """Takes `set_epoch`, which Lightning and `DistributedSampler` loops call here."""
        return self._progress

    def __len__(self) -> int:
        """This rank's number of batches in a whole epoch."""
        return self.frozen_config.schedule.count(self.frozen_config.sharding())

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        self._check_open()
        return self._batches()

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch.

        Args:
            epoch: From 0 on. A position that was restored within this epoch is kept.
        """
        self._progress.set_epoch(epoch)

    def set_transforms(self, transforms: Any) -> None:
        """Use another recipe from the next batch on. The order and the position stay.

        Args:
            transforms: As for the constructor.
        """
        self._compile(transforms)
        self._stop()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. Any rank's state restores all ranks."""
        return self._progress.state(self.frozen_config.state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass deliver what was left, under any batch size and world size.

        Args:
            state: What `state_dict` gave, on a loader with the same store, seed and order.
        """
        self._progress.restore(state, self.frozen_config.state)

    def close(self) -> None:
        """Release the threads and the GPU memory. Batches already delivered stay valid."""
        self._closed = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        train = self.frozen_config.train
        return f"Loader({self.store!r}, batch_size={self.batch_size}, train={train})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prefetcher": None, "_finalizer": None}

    def _compile(self, transforms: Any) -> None:
        config = self.frozen_config
        dtype, fill = str(config.dtype).removeprefix("torch."), config.targets.ignore_index
        config = replace(config, transforms=translated(transforms, dtype, fill))
        pipeline = config.pipeline  # compiled now, so that a bad recipe is refused now
        if self._checks_sizes:
            pipeline.check_sizes(self._indices)
        self.frozen_config = config

    def _batches(self) -> Iterator[tuple[Any, Any]]:
        progress, stats, asked = self._progress, self._stats, time.perf_counter()
        sharding = self.frozen_config.sharding()
        steps, (epoch, position) = self.frozen_config.schedule.begin(progress.upcoming)
        count = steps.count(sharding, position)
        for taken in range(1, count + 1):
            self._check_open()
            with self._timeline.span("waiting for data"):
                step, batch = self._running().take(steps, sharding, Cursor(epoch, position))
            position = step.stop
            progress.delivered = Cursor(epoch + 1) if taken == count else Cursor(epoch, position)
            if taken == 2:  # taking one batch, as `next(iter(loader))` does, uses up no epoch
                progress.finish(epoch)
            given = time.perf_counter()
            stats.add_batch(len(step.rows), given - asked)
            yield batch
            asked = time.perf_counter()
            stats.seconds += asked - given
        progress.finish(epoch)
        progress.delivered = progress.upcoming

    def _running(self) -> Prefetcher:
        if self._prefetcher is None or self._prefetcher.process != os.getpid():
            config = self.frozen_config
            config = replace(config, device=self.device, num_threads=config.threads)
            self._prefetcher = Prefetcher(config, self._timeline)
            self._finalizer = weakref.finalize(self, self._prefetcher.close)
        return self._prefetcher

    def _stop(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            self._finalizer()

    def _check_open(self) -> None:
        if self._closed:
            raise OptionError("This loader has been closed; make a new one.")


def copy_of(loader: Loader, timeline: Timeline, **settings: Any) -> Loader:
    """A loader that goes on from the same position by itself, with these settings changed."""
    config = loader.frozen_config
    settings = {"device": loader.device, "schedule": config.schedule.copy(), **settings}
    other = copy.copy(loader)
    own = {"_progress": copy.copy(loader.sampler), "_stats": Stats(), "_timeline": timeline}
    vars(other).update(own, frozen_config=replace(config, **settings))
    return other


def _clips(source: DataSource, train: bool, **options: int | None) -> Clips | None:
    if source.images.is_video:
        return Clips.of(np.diff(source.read_column("video.place.offsets")), train, **options)
    if given := [name for name, value in options.items() if value is not None]:
        raise OptionError(f"{given[0]} is for videos, but {source.path} holds images.")
    return None
