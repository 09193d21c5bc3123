"""`Loader`: batches of `(images, targets)` from a store."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from dali_pipes.clips import Clips
from dali_pipes.errors import OptionError, one_of, whole_number
from dali_pipes.graph.backend import Backend
from dali_pipes.graph.layout import Output
from dali_pipes.graph.program import Program
from dali_pipes.ordering import Order, Sharding, Shuffler, checked_rows
from dali_pipes.store.reader import CHANNELS, Store, as_store
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.translate import translated
from dali_pipes.wrappers import devices
from dali_pipes.wrappers.batches import Setup
from dali_pipes.wrappers.epochs import Epochs, Place
from dali_pipes.wrappers.feed import Feed
from dali_pipes.wrappers.recipe import Recipe
from dali_pipes.wrappers.samplers import Sampled
from dali_pipes.wrappers.stats import Stats
from dali_pipes.wrappers.targets import Targets
from dali_pipes.wrappers.timeline import Timeline

#: What DALI produces for each type. It has no bfloat16, so torch rounds that from float32.
_GRAPH_TYPES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "float32",
    torch.uint8: "uint8",
}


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
        self._store = as_store(store)
        self._batch_size = whole_number("batch_size", batch_size)
        self._train, self._drop_last = bool(train), bool(drop_last)
        self._seed = whole_number("seed", seed, None)
        self._channels_first = one_of("output_format", output_format, ("TCHW", "CTHW")) == "CTHW"
        self._clips = self._choose_clips(
            frames_per_clip=frames_per_clip,
            frame_stride=frame_stride,
            step_between_clips=step_between_clips,
            clips_per_video=clips_per_video,
        )
        self._indices = (
            None if indices is None else checked_rows("indices", indices, len(self.store))
        )
        self._orders = self._choose_orders(sampler, repeats, shuffle)
        self._rank, self._world_size = rank, world_size
        if world_size is not None or rank is None:
            self._sharding()
        self._device = devices.checked_device(device)
        self._threads = None if num_threads is None else whole_number("num_threads", num_threads)
        self._prefetch = whole_number("prefetch", prefetch)
        share = devices.checked_decoder_load(hw_decoder_load)
        self._backend = Backend(self._device.type == "cuda", share, bool(region_decoding))
        self._dtype = one_of("dtype", dtype, _GRAPH_TYPES)
        self._output = Output(_GRAPH_TYPES[dtype], bool(channels_last))
        self._channels = CHANNELS[
            one_of("mode", mode or self.store._manifest.images.mode, CHANNELS)
        ]
        self._targets = Targets(self.store, target, target_keys, target_transform, ignore_index)
        self._wrap = None
        if tv_tensors:
            if target_transform is not None:
                raise OptionError("tv_tensors cannot tell what target_transform gives; drop one.")
            from dali_pipes.wrappers.tv_tensors import wrapped

            self._wrap = wrapped
        self._epochs, self._stats, self._timeline = Epochs(), Stats(), Timeline()
        self._closed = False
        self._feed: Feed | None = None
        self._compile(transforms)

    @property
    def store(self) -> Store:
        return self._store

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def device(self) -> torch.device:
        """Where batches arrive."""
        return self._feed.device if self._feed else devices.with_index(self._device)

    @property
    def epoch(self) -> int:
        """The epoch that the next pass will deliver."""
        return self._epochs.upcoming.epoch

    @property
    def stats(self) -> Stats:
        """Running figures, such as `samples_per_second` and `wait_fraction`."""
        return self._stats

    @property
    def sampler(self) -> Epochs:
        """Takes `set_epoch`, which Lightning and `DistributedSampler` loops call here."""
        return self._epochs

    def __len__(self) -> int:
        """This rank's number of batches in a whole epoch."""
        return self._sharding().count(len(self._orders))

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        self._check_open()
        return self._pass()

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch. A position restored within that epoch is kept."""
        self._epochs.set_epoch(epoch)

    def set_transforms(self, transforms: Any) -> None:
        """Use another recipe from the next batch on. The order and the position stay."""
        self._compile(transforms)
        self._drop_feed()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered. Any rank's state restores all ranks."""
        return self._epochs.state(self._facts)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass deliver what was left, under any batch size and world size."""
        self._epochs.restore(state, self._facts)

    def close(self) -> None:
        """Release the threads and the GPU memory. Batches already delivered stay valid."""
        self._closed = True
        self._drop_feed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self.store!r}, batch_size={self.batch_size}, train={self._train})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_feed": None, "_program": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compile(self._transforms)

    def _choose_clips(self, **options: int | None) -> Clips | None:
        if self.store._manifest.images.is_video:
            lengths = np.diff(self.store._column("video.place.offsets"))
            return Clips.of(lengths, self._train, **options)
        if given := [name for name, value in options.items() if value is not None]:
            raise OptionError(f"{given[0]} is for videos, but {self.store.path} holds images.")
        return None

    def _choose_orders(
        self, sampler: Any, repeats: int, shuffle: bool | None
    ) -> Shuffler | Sampled:
        length, repeats = len(self.store), whole_number("repeats", repeats)
        rows = self._indices
        if self._clips:
            length, rows = len(self._clips), None if rows is None else self._clips.of_videos(rows)
        if sampler is None:
            shuffles = self._train if shuffle is None else bool(shuffle)
            return Shuffler(length, rows, repeats, shuffles, self._seed)
        if shuffle:
            raise OptionError("sampler and shuffle=True both decide the order; drop one.")
        return Sampled(sampler, length, rows, repeats, self._seed)

    def _compile(self, transforms: Any) -> None:
        listed = translated(
            transforms, str(self._dtype).removeprefix("torch."), self._targets.ignore_index
        )
        program = self._program_for(listed, self._backend)
        if isinstance(self._orders, Shuffler) and len(self._orders):
            program.rehearse(self._indices)
        self._transforms, self._program = listed, program

    def _program_for(self, transforms: Sequence[Transform], backend: Backend) -> Program:
        followers = self._targets.followers
        return Program(self.store, transforms, self._channels, self._output, followers, backend)

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        orders = self._orders
        rows = orders.indices
        return {
            "store": self.store._manifest.identity,
            "seed": self._seed,
            "shuffle": orders.shuffle if isinstance(orders, Shuffler) else "sampler",
            "repeats": orders.repeats,
            "indices": None if rows is None else hashlib.sha256(rows.data).hexdigest()[:16],
            **({"clips": self._clips.facts} if self._clips else {}),
        }

    def _sharding(self) -> Sharding:
        rank, world_size = self._rank, self._world_size
        if isinstance(self._orders, Sampled) and (shard := self._orders.shard):
            if rank not in (None, shard[0]) or world_size not in (None, shard[1]):
                raise OptionError(
                    f"The sampler is rank {shard[0]} of {shard[1]}, but the loader was given "
                    f"rank={rank} and world_size={world_size}; leave those two out."
                )
            rank, world_size = shard
        rank, world_size = devices.rank_and_world(rank, world_size)
        return Sharding(self.batch_size, rank, world_size, self._train, self._drop_last)

    def _pass(self) -> Iterator[tuple[Any, Any]]:
        epochs, sharding, orders = self._epochs, self._sharding(), self._orders
        (epoch, position), stats, asked = epochs.upcoming, self._stats, perf_counter()
        # A sampler is the user's code, so it runs on the user's thread, and not ahead of time.
        source = orders.order(epoch) if isinstance(orders, Sampled) else orders
        if isinstance(source, Order):
            position -= position % source.stride
        count = sharding.count(len(source), position)
        for taken in range(1, count + 1):
            self._check_open()
            with self._timeline.span("waiting for data"):
                step, batch = self._running_feed().take(source, sharding, Place(epoch, position))
            position = step.stop
            epochs.delivered = Place(epoch + 1) if taken == count else Place(epoch, position)
            if taken == 2:  # up to here it might have been a peek
                epochs.use_up(epoch)
            given = perf_counter()
            stats._delivered(len(step.rows), given - asked)
            yield batch
            asked = perf_counter()
            stats.seconds += asked - given
        epochs.use_up(epoch)
        epochs.delivered = epochs.upcoming

    def _running_feed(self) -> Feed:
        if self._feed is None or self._feed.process != os.getpid():
            self._feed = Feed(self._recipe(), self._setup())
        return self._feed

    def _recipe(self) -> Recipe:
        return Recipe(
            self._program,
            self._targets,
            self._seed,
            self._dtype,
            self._wrap,
            self._clips,
            self._channels_first,
        )

    def _setup(self) -> Setup:
        threads = self._threads or devices.default_threads(self._device)
        return Setup(self.batch_size, threads, self._prefetch, self.device, self._timeline)

    def _drop_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed.close()

    def _check_open(self) -> None:
        if self._closed:
            raise OptionError("This loader has been closed; make a new one.")
