"""`Loader`: batches of `(images, targets)` from a store."""

import copy
import inspect
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from typing_extensions import Self

from dali_pipes.errors import DaliPipesError, OptionError, one_of, warn, whole_number
from dali_pipes.fields.boxes import BOX_FORMATS
from dali_pipes.ir import ops
from dali_pipes.sampling import (
    Clips,
    Cursor,
    Parts,
    Progress,
    Sharding,
    ShuffleSchedule,
    Step,
    Steps,
    Tiling,
)
from dali_pipes.sampling.schedule import check_position
from dali_pipes.store import CHANNELS, DataSource, Store, as_store
from dali_pipes.store.reader import naming_damage
from dali_pipes.store.stream import StreamReader
from dali_pipes.store.views import checked_rows
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.compat.from_torchvision import translated
from dali_pipes.transforms.windows import tiling_of
from dali_pipes.video.tracks import need_pyav
from dali_pipes.wrappers import ladder
from dali_pipes.wrappers.agreement import Agreement
from dali_pipes.wrappers.attributes import NoEffectError, RankSampler, dataset_of
from dali_pipes.wrappers.config import GRAPH_TYPES, Config
from dali_pipes.wrappers.passes import Passes
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.boxes import BoxStyle
from dali_pipes.wrappers.runtime.prefetcher import Prefetcher
from dali_pipes.wrappers.runtime.read_ahead import check_cache
from dali_pipes.wrappers.runtime.targets import Targets, output_places
from dali_pipes.wrappers.runtime.timeline import Timeline
from dali_pipes.wrappers.samplers import schedule_for
from dali_pipes.wrappers.stats import Stats

#: So many looks in a row at an epoch's first batch are more likely a training loop.
_MANY_LOOKS = 4


class Loader:
    """Iterating gives one epoch of `(images, targets)`, decoded and transformed by DALI.

    Args:
        store: A `Store`, a view of one, or its path.
        batch_size: Samples in a batch of one rank; 128 by default.
        train: Shuffle, and give every rank the same number of steps. Otherwise keep the order,
            and give each sample exactly once across all ranks.
        transforms: A list of `dali_pipes.transforms`, or a torchvision `Compose`.
        target: A field name, or a tuple of names. By default the dataset's main target.
        target_keys: Further keys for the dicts of the target `objects`. A dict also names them,
            as `{"class_labels": "labels"}` does for Hugging Face's detectors.
        box_format: `"xyxy"`, which is the default, `"xywh"` or `"cxcywh"`.
        normalize_boxes: Divide boxes by the image's width and height, before any batch padding.
        max_objects: Give `objects` as one dict of tensors, padded to this many, with a `count`.
        keep_crowd: False leaves out the objects whose `iscrowd` is set.
        target_transform: Called on each sample's target, as in torchvision. Its tensors are on
            the CPU on any device, and those that it returns are moved to the device.
        output: Makes each batch a dict with these keys, in place of `target`. Each value is a
            field's name, or `"image"` (`"video"`) for the images.
        batch_transform: Called on each finished batch, off the training thread. What it returns
            is delivered, with its tensors moved to the device.
        shuffle: Overrides what `train` says about the order. `"blocks"` shuffles so that the store
            is read in long runs, and is what training on a streamed store does by default.
        drop_last: Leave out a last global batch that is not full.
        sampler: Any torch sampler, in place of `shuffle`.
        batch_sampler: Any torch batch sampler, in place of `batch_size`, `shuffle` and `sampler`.
            Ranks share out its batches whole.
        even_batches: Give all ranks full batches, as accelerate's `gather_for_metrics` needs them.
            The last ones are filled from the start of the epoch.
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
        region_decoding: Decode only the part of an image that a crop keeps. Without it, a GPU
            interpolates chroma as the CPU does.
        rank: By default that of `torch.distributed`, when iteration starts.
        world_size: Likewise.
        ignore_index: The id with which masks are padded.
        tv_tensors: Give images, boxes, masks and points as torchvision's `tv_tensors`.
        frames_per_clip: For video; 16 by default.
        frame_stride: Take every n-th frame; 1 by default.
        step_between_clips: In evaluation, start a clip every n frames. By default they adjoin.
        clips_per_video: That many clips of each video, in evaluation evenly spaced.
        output_format: `"TCHW"`, or `"CTHW"` as torchvision's video models take it.
        segments: Take one frame from each of this many equal parts of the video: a random one in
            training, and otherwise the middle one.
        frame_rate: Count frames by time, as if each video had this many a second.
        video_decoder: `"auto"` uses a GPU's NVDEC where it can, and `"cpu"` never.

    Examples:
        >>> recipe = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
        >>> for images, labels in dp.Loader("stores/train", 256, train=True, transforms=recipe):
        ...     loss = criterion(model(images), labels)
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        batch_size: int | None = None,
        *,
        train: bool = False,
        transforms: Any = (),
        target: str | Sequence[str] | None = None,
        target_keys: Sequence[str] | Mapping[str, str] | None = None,
        box_format: str | None = None,
        normalize_boxes: bool = False,
        max_objects: int | None = None,
        keep_crowd: bool = True,
        target_transform: Callable[[Any], Any] | None = None,
        output: Mapping[str, str] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        shuffle: bool | str | None = None,
        drop_last: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        even_batches: bool = False,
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
        segments: int | None = None,
        frame_rate: float | None = None,
        video_decoder: str = "auto",
    ) -> None:
        self._store = as_store(store)
        source = self._store.source
        seed = whole_number("seed", seed, None)
        if output is not None and not (target is None and target_transform is None):
            raise OptionError("output takes the place of target and target_transform; drop those.")
        target, places = (target, None) if output is None else output_places(source, output)
        targets = Targets(source, target, target_keys, target_transform, ignore_index)
        recipe = _translated(
            transforms, one_of("dtype", dtype, GRAPH_TYPES), targets, output_format
        )
        parts = _parts(
            source,
            recipe,
            bool(train),
            frames_per_clip=frames_per_clip,
            frame_stride=frame_stride,
            step_between_clips=step_between_clips,
            clips_per_video=clips_per_video,
            segments=segments,
            frame_rate=frame_rate,
        )
        self._indices = None if indices is None else checked_rows("indices", indices, len(source))
        if batch_sampler is not None and batch_size is not None:
            raise OptionError("batch_sampler and batch_size both decide the batches; drop one.")
        self._batch_sampler = batch_sampler
        streams = [reader for reader in self._store.readers if isinstance(reader, StreamReader)]
        schedule = schedule_for(
            source,
            parts,
            self._indices,
            bool(train),
            shuffle,
            sampler,
            batch_sampler,
            repeats,
            seed,
            bool(streams),
        )
        if even_batches and (batch_sampler is not None or schedule.shard):
            raise OptionError("even_batches cannot fill batches that a sampler makes or shards.")
        boxes = BoxStyle(
            one_of("box_format", str(box_format).lower(), BOX_FORMATS) if box_format else None,
            bool(normalize_boxes),
            None if max_objects is None else whole_number("max_objects", max_objects),
            bool(keep_crowd),
        )
        if boxes != BoxStyle() and not any(kind.has_boxes for kind in targets.kinds):
            raise OptionError(
                "box_format, normalize_boxes, max_objects and keep_crowd need the target 'objects'."
            )
        if tv_tensors and (boxes.normalize or boxes.most):
            raise OptionError("tv_tensors holds boxes in pixels, a sample at a time; drop one.")
        if batch_transform is not None and not callable(batch_transform):
            raise OptionError(f"batch_transform is {batch_transform!r:.80}; use a function.")
        if tv_tensors and target_transform is not None:
            raise OptionError("tv_tensors cannot tell what target_transform gives; drop one.")
        if tv_tensors and not find_spec("torchvision"):
            raise DaliPipesError("tv_tensors=True needs torchvision; install it.")
        #: The settings, frozen. It serves dali-pipes' own tools, and is not part of the API.
        self.frozen_config = Config(
            source=source,
            streams=streams,
            schedule=schedule,
            parts=parts,
            transforms=(),
            targets=targets,
            batch_size=whole_number("batch_size", 128 if batch_size is None else batch_size),
            train=bool(train),
            drop_last=bool(drop_last),
            seed=seed,
            rank=rank,
            world_size=world_size,
            channels=CHANNELS[one_of("mode", mode or source.images.mode, CHANNELS)],
            dtype=dtype,
            channels_last=bool(channels_last),
            channels_first=one_of("output_format", output_format, ("TCHW", "CTHW")) == "CTHW",
            tv_tensors=bool(tv_tensors),
            device=devices.checked_device(device),
            num_threads=None if num_threads is None else whole_number("num_threads", num_threads),
            prefetch=whole_number("prefetch", prefetch),
            hw_decoder_load=devices.checked_decoder_load(hw_decoder_load),
            region_decoding=bool(region_decoding),
            use_nvdec=one_of("video_decoder", video_decoder, ("auto", "cpu")) == "auto",
            output=places,
            batch_transform=batch_transform,
            even_batches=bool(even_batches),
            boxes=boxes,
            gpu_path=ladder.first_path(),
        )
        if mode and source.images.storage == "dense" and not self.frozen_config.targets.rasters:
            raise OptionError(f"mode is for 8-bit images, but {source.title} holds dense values.")
        if world_size is not None or rank is None:
            self.frozen_config.sharding()
            check_cache(self.frozen_config)
        # A sampler may leave out the images that a crop cannot fit, so they are not checked ahead.
        self._checks_sizes = isinstance(schedule, ShuffleSchedule) and schedule.epoch_length > 0
        self._progress, self._stats, self._timeline = Progress(), Stats(), Timeline()
        self._closed = False
        self._passes = Passes()
        #: None in a copy, which has no twin on the other ranks.
        self._agreement: Agreement | None = Agreement()
        self._prefetcher: Prefetcher | None = None
        self._compile(recipe)

    @property
    def store(self) -> Store:
        """The store that is read."""
        return self._store

    @property
    def dataset(self) -> Any:
        """The untransformed samples as a read-only `Dataset`; for clips or tiles, numbers."""
        return dataset_of(self._store, self.frozen_config, self._indices)

    @property
    def batch_sampler(self) -> Any:
        """The one that was given, or None."""
        return self._batch_sampler

    @property
    def batch_size(self) -> int | None:
        """The samples in a full batch of one rank, or None with a `batch_sampler`.

        A new value holds from the next pass on.
        """
        return self.frozen_config.batch_size if self._batch_sampler is None else None

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        if self._batch_sampler is not None:
            raise NoEffectError("This loader's batch_sampler decides the size of its batches.")
        self.frozen_config = replace(
            self.frozen_config, batch_size=whole_number("batch_size", size)
        )
        self._stop()

    @property
    def mixup_enabled(self) -> bool:
        """Whether MixUp or CutMix acts. Set it to False to turn both off; labels stay soft."""
        return self.frozen_config.mixing and self.frozen_config.can_mix

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        if not self.frozen_config.can_mix:
            raise NoEffectError(
                "mixup_enabled has no effect: the transforms have no MixUp or CutMix."
            )
        if bool(enabled) != self.frozen_config.mixing:
            self.frozen_config = replace(self.frozen_config, mixing=bool(enabled))
            self._stop()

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
    def sampler(self) -> RankSampler:
        """This rank's rows, as a `DistributedSampler` gives them. It has `len` and `set_epoch`."""
        return RankSampler(self.frozen_config, self._progress)

    def __setattr__(self, name: str, value: Any) -> None:
        known = isinstance(getattr(type(self), name, None), property) or name == "frozen_config"
        own = type(self) is not Loader and name not in inspect.signature(Loader).parameters
        if not (known or own or name.startswith("_")):
            raise NoEffectError(
                f"Setting {name} on a Loader would have no effect. Only batch_size and "
                "mixup_enabled can be set; for the rest, use set_transforms or make a new loader."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """This rank's number of batches in a whole epoch."""
        return self.frozen_config.schedule.count(self.frozen_config.sharding())

    def __iter__(self) -> Iterator[Any]:
        self._check_open()
        return self._batches()

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch.

        Args:
            epoch: From 0 on. A position that was restored within this epoch is kept, and one at
                its end leaves the pass empty.
        """
        self._progress.set_epoch(epoch)

    def set_transforms(self, transforms: Any) -> None:
        """Use another recipe from the next batch on. The order and the position stay.

        Args:
            transforms: As for the constructor.
        """
        config = self.frozen_config
        form = "CTHW" if config.channels_first else "TCHW"
        recipe = _translated(transforms, config.dtype, config.targets, form)
        if tiling_of(recipe) != tiling_of(config.transforms):
            raise OptionError("Other Tiles would give other samples; make a new loader for them.")
        self._compile(recipe)
        self._stop()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. Any rank's state restores all ranks."""
        return self._progress.state(self.frozen_config.state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass deliver what was left, under any batch size and world size.

        Args:
            state: What `state_dict` gave, on a loader with the same store, seed and order.
        """
        restored, schedule = copy.copy(self._progress), self.frozen_config.schedule
        restored.restore(state, self.frozen_config.state)
        if isinstance(schedule, ShuffleSchedule):  # a sampler's epoch is known once it begins
            check_position(schedule, restored.upcoming.position)
        vars(self._progress).update(vars(restored))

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
        return {
            **vars(self),
            "_prefetcher": None,
            "_finalizer": None,
            "_passes": Passes(),
            "_agreement": None,
        }

    def _compile(self, recipe: Sequence[Transform]) -> None:
        config = replace(self.frozen_config, transforms=recipe)
        pipeline = config.pipeline  # compiled now, so that a bad recipe is refused now
        if self._checks_sizes:
            with naming_damage(self._store.readers):
                pipeline.check_sizes(self._indices)
        config.warn_of_doubts()
        if pipeline.backend.device == "gpu" and config.has(ops.Displace):
            devices.need_npp()
        self.frozen_config = config
        self._stats.path = config.path

    def _batches(self) -> Iterator[Any]:
        progress, stats, asked = self._progress, self._stats, time.perf_counter()
        config, sharding = self.frozen_config, self.frozen_config.sharding()
        config.source.check_unchanged(every_file=True)
        has_ended = progress.has_ended
        steps, (epoch, position) = config.schedule.begin(progress.upcoming)
        check_position(steps, position)
        count, largest = steps.count(sharding, position), steps.largest(sharding)
        # In evaluation the first rank may have one step more than this one.
        most = steps.count(replace(sharding, rank=0), position)
        if has_ended:
            count = most = 0
        if self._agreement:
            self._agreement.begin(config, Cursor(epoch, position), most)
        progress.begin()
        if progress.looks == _MANY_LOOKS and config.epochs_differ:
            warn(
                f"This loader has begun with the same batch {_MANY_LOOKS} times, since a look at "
                "one batch uses up no epoch. To train on next(iter(loader)), keep one iterator, or "
                "call set_epoch before each."
            )
        with self._passes.open(epoch, config) as this:
            for taken in range(1, count + 1):
                self._check_open()
                this.advance(last=taken == count)
                if self._agreement:
                    self._agreement.check(config, is_last_step=taken == count)
                with self._timeline.span("waiting for data"), naming_damage(self._store.readers):
                    step, batch = self._take(steps, sharding, Cursor(epoch, position), largest)
                position = step.stop
                progress.delivered = Cursor(epoch + 1) if taken == most else Cursor(epoch, position)
                if taken == 2:  # taking one batch, as `next(iter(loader))` does, uses up no epoch
                    progress.finish(epoch)
                given = time.perf_counter()
                stats.add_batch(len(step.rows), given - asked)
                yield batch
                asked = time.perf_counter()
                stats.seconds += asked - given
        if self._agreement:
            self._agreement.check(config)
        progress.finish(epoch)
        progress.delivered = progress.upcoming

    def _take(
        self, steps: Steps, sharding: Sharding, cursor: Cursor, batch_size: int
    ) -> tuple[Step, Any]:
        """The batch at the cursor. If a GPU fails on it, it is made again, so none is lost."""
        has_freed_memory = False
        while True:
            try:
                return self._running(batch_size).take(steps, sharding, cursor)
            except ladder.GpuFault as fault:
                self._stop()
                if not ladder.is_out_of_memory(fault):
                    self._step_down(fault)
                    continue
                if has_freed_memory:
                    raise ladder.out_of_memory(str(fault)) from fault.error
            ladder.free_torchs_cache()
            has_freed_memory = True

    def _step_down(self, fault: ladder.GpuFault) -> None:
        failed = self.frozen_config
        path = ladder.lower_path(failed)
        if path is None:
            raise fault.error from fault.error.__cause__
        self.frozen_config = replace(failed, gpu_path=path)
        message = ladder.step_down_warning(failed.path, path, str(fault))
        self._stats.path = path
        self._stats.step_downs += (message,)
        warn(message)

    def _running(self, batch_size: int) -> Prefetcher:
        """A prefetcher of this process, whose pipelines take batches of this size."""
        if self._prefetcher and self._prefetcher.config.batch_size < batch_size:
            self._stop()
        if self._prefetcher is None or self._prefetcher.process != os.getpid():
            config = self.frozen_config
            config = replace(
                config, device=self.device, num_threads=config.threads, batch_size=batch_size
            )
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
    own = {
        "_progress": copy.copy(loader.sampler.progress),
        "_stats": Stats(),
        "_timeline": timeline,
    }
    vars(other).update(own, frozen_config=replace(config, **settings))
    other.stats.path = loader.stats.path
    return other


def _translated(
    transforms: Any, dtype: torch.dtype, targets: Targets, form: str
) -> list[Transform]:
    pads = any(mask.fill == targets.ignore_index and not mask.is_regions for mask in targets.masks)
    name = str(dtype).removeprefix("torch.")
    return translated(transforms, name, targets.ignore_index if pads else None, form)


def _parts(
    source: DataSource, recipe: Sequence[Transform], train: bool, **options: float | None
) -> Parts | None:
    tiles = tiling_of(recipe)
    if source.images.is_video and tiles:
        raise OptionError(f"Tiles is for images, but {source.title} holds videos.")
    if source.images.storage == "packets":
        need_pyav(f"Loading {source.title}")
    if source.images.is_video or any(value is not None for value in options.values()):
        return Clips.of(source, train, **options)
    return tiles and Tiling(source.read_sizes(), *tiles)
