"""`Loader`: batches of `(images, targets)` from a store."""

import copy
import inspect
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from typing_extensions import Self

from dali_pipes.aliases import JsonObject
from dali_pipes.converters.adapters.unwrap import UserDataset
from dali_pipes.errors import OptionError, whole_number
from dali_pipes.ir import ops
from dali_pipes.sampling import (
    Progress,
    ShuffleSchedule,
)
from dali_pipes.sampling.clips import ClipOptions
from dali_pipes.sampling.progress import saved_cursor
from dali_pipes.sampling.schedule import check_position
from dali_pipes.store import Store
from dali_pipes.store.reader import naming_damage
from dali_pipes.store.stream import StreamReader
from dali_pipes.store.views import Rows, checked_rows
from dali_pipes.transforms.fitting import warn_of_unpaired_flips
from dali_pipes.transforms.windows import tiling_of
from dali_pipes.wrappers import ladder
from dali_pipes.wrappers.agreement import Agreement
from dali_pipes.wrappers.attributes import NoEffectError, RankSampler, dataset_of
from dali_pipes.wrappers.compiler import CompiledRecipe, native_transforms, parts_of
from dali_pipes.wrappers.config import (
    Batching,
    Config,
    Delivery,
    Hardware,
    check_combination,
    compile_config,
)
from dali_pipes.wrappers.origin import Origin
from dali_pipes.wrappers.passes import Passes
from dali_pipes.wrappers.python_steps.live import LiveSource
from dali_pipes.wrappers.python_steps.notice import say_which_steps_are_python
from dali_pipes.wrappers.recipe import Recipe
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.boxes import BoxStyle
from dali_pipes.wrappers.runtime.collator import FinishedBatch
from dali_pipes.wrappers.runtime.engine import Engine
from dali_pipes.wrappers.runtime.read_ahead import check_cache
from dali_pipes.wrappers.runtime.targets import Targets, targets_of_output
from dali_pipes.wrappers.runtime.timeline import Timeline
from dali_pipes.wrappers.samplers import Ordering
from dali_pipes.wrappers.stats import Stats


class Loader:
    """Iterating gives one epoch of `(images, targets)`, decoded and transformed by DALI.

    Args:
        store: A `Store`, a view of one, or its path; or a map-style torch dataset. One whose
            files are known, such as an `ImageFolder`, is converted in place. Any other is read
            live, and its batches have the form of its items.
        batch_size: Samples in a batch of one rank; 128 by default.
        train: Shuffle, and give every rank the same number of steps. Otherwise keep the order,
            and give each sample exactly once across all ranks.
        transforms: A list of `dali_pipes.transforms`, other libraries' transforms and any
            functions, or one of those. By default the `transform` of a dataset that is converted.
        target: A field name, or a tuple of names. By default the dataset's main target.
        target_keys: Further keys for the dicts of the target `objects`. A dict also names them,
            as `{"class_labels": "labels"}` does for Hugging Face's detectors.
        box_format: `"xyxy"`, which is the default, `"xywh"` or `"cxcywh"`; or `"xywhr"` for
            oriented boxes, as centre, size and angle in radians.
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
        num_workers: The processes for Python steps and live datasets, and at least one. By default
            as many as `num_threads`. A native recipe on a store needs none.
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
        clips_per_video: That many clips of each video, in evaluation evenly spaced. `"all"` gives
            as many as `step_between_clips` does, and one more if frames are left at the end.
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
        store: Store | str | os.PathLike[str] | UserDataset,
        batch_size: int | None = None,
        *,
        train: bool = False,
        transforms: object = None,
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
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        even_batches: bool = False,
        indices: Rows | None = None,
        repeats: int = 1,
        seed: int = 0,
        device: str | int | torch.device = "auto",
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        mode: str | None = None,
        num_threads: int | None = None,
        num_workers: int | None = None,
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
        clips_per_video: int | str | None = None,
        output_format: str = "TCHW",
        segments: int | None = None,
        frame_rate: float | None = None,
        video_decoder: str = "auto",
    ) -> None:
        self._origin = origin = Origin.of(store, mode, follows_transform=transforms is None)
        source = origin.source
        if sampler is not None or batch_sampler is not None or indices is not None:
            origin.check_rows_match()
        if transforms is None:
            transforms = origin.transforms.transform
        if target_transform is None:
            target_transform = origin.transforms.target_transform
        seed = whole_number("seed", seed, None)

        output_indices, is_flat = None, False
        if isinstance(source, LiveSource):
            if target is None and output is None and target_transform is None:
                output, is_flat = source.form.keys, source.layout.shape == "tuple"
            target_keys = target_keys or source.keys_of_objects(target, output)
        if output is not None:
            if target is not None or target_transform is not None:
                raise OptionError(
                    "output takes the place of target and target_transform; drop those."
                )
            target, output_indices = targets_of_output(source, output)
        targets = Targets(source, target, target_keys, target_transform, ignore_index)
        delivery = Delivery(output_indices, batch_transform, tv_tensors, output_format, is_flat)

        if batch_sampler is not None and batch_size is not None:
            raise OptionError("batch_sampler and batch_size both decide the batches; drop one.")
        batch_size = 128 if batch_size is None else batch_size
        batching = Batching(batch_size, train, drop_last, even_batches, rank, world_size)

        transforms = native_transforms(transforms, dtype, targets, delivery.output_format)
        clips = ClipOptions(
            frames_per_clip, frame_stride, step_between_clips, clips_per_video, segments, frame_rate
        )
        parts = parts_of(source, transforms, batching.train, clips)
        boxes = BoxStyle.checked(box_format, normalize_boxes, max_objects, keep_crowd)
        recipe = Recipe(
            transforms,
            targets,
            mode,
            dtype,
            bool(channels_last),
            boxes,
            parts,
            seed,
            tv_tensors=bool(tv_tensors),
        )

        rows = None if indices is None else checked_rows("indices", indices, len(source))
        self._ordering = Ordering(shuffle, sampler, batch_sampler, rows, repeats, seed)
        streams = [reader for reader in self._origin.readers if isinstance(reader, StreamReader)]
        schedule = self._ordering.schedule(source, parts, batching.train, is_streamed=bool(streams))

        hardware = Hardware(
            devices.checked_device(device),
            num_threads,
            prefetch,
            hw_decoder_load,
            region_decoding,
            video_decoder,
            gpu_path=ladder.first_path(),
            num_workers=num_workers,
        )
        in_place = any(reader.manifest.is_in_place for reader in origin.readers)
        config = Config(source, streams, schedule, batching, recipe, delivery, hardware, in_place)
        check_combination(config)
        if batching.world_size is not None or batching.rank is None:  # else it waits for the group
            check_cache(config)

        self._engine = Engine(config, Stats(), Timeline())
        self._progress = Progress()
        self._passes = Passes(Agreement())
        self._closed = False
        self._said: set[str] = set()
        self._use_recipe(config)

    @property
    def store(self) -> Store:
        """The store that is read."""
        if self._origin.store is None:
            raise NoEffectError(f"The {self._origin.source.title} is read live, and has no store.")
        return self._origin.store

    @property
    def frozen_config(self) -> Config:
        """The settings. They serve dali-pipes' own tools, and are not part of the API."""
        return self._engine.config

    @property
    def compiled_recipe(self) -> CompiledRecipe:
        """The recipe as it runs. It is not part of the API either."""
        return self._engine.compiled

    @property
    def dataset(self) -> Any:
        """The dataset that was given.

        For a store it is the untransformed samples as a read-only `Dataset`, and for clips or tiles
        their numbers.
        """
        dataset, indices = self._origin.dataset, self._ordering.indices
        if dataset is None:
            return dataset_of(self.store, self.frozen_config.recipe, indices)
        return dataset if indices is None else torch.utils.data.Subset(dataset, indices.tolist())

    @property
    def batch_sampler(self) -> Iterable[Iterable[int]] | None:
        """The one that was given, or None."""
        return self._ordering.batch_sampler

    @property
    def batch_size(self) -> int | None:
        """The samples in a full batch of one rank, or None with a `batch_sampler`.

        A new value holds from the next pass on.
        """
        return self.frozen_config.batching.batch_size if self.batch_sampler is None else None

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        if self.batch_sampler is not None:
            raise NoEffectError("This loader's batch_sampler decides the size of its batches.")
        config = self.frozen_config.with_batching(batch_size=size)
        self._engine.configure(config, self.compiled_recipe)

    @property
    def mixup_enabled(self) -> bool:
        """Whether MixUp or CutMix acts. Set it to False to turn both off; labels stay soft."""
        return self.frozen_config.recipe.mixing and self.compiled_recipe.can_mix

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        if not self.compiled_recipe.can_mix:
            raise NoEffectError(
                "mixup_enabled has no effect: the transforms have no MixUp or CutMix."
            )
        if bool(enabled) != self.frozen_config.recipe.mixing:
            config = self.frozen_config.with_recipe(mixing=bool(enabled))
            self._engine.configure(config, compile_config(config))

    @property
    def device(self) -> torch.device:
        """Where batches arrive."""
        return self._engine.device

    @property
    def epoch(self) -> int:
        """The epoch that the next pass will deliver."""
        return self._progress.upcoming.epoch

    @property
    def stats(self) -> Stats:
        """Running figures, such as `samples_per_second` and `wait_fraction`."""
        return self._engine.stats

    @property
    def sampler(self) -> RankSampler:
        """This rank's rows, as a `DistributedSampler` gives them. It has `len` and `set_epoch`."""
        return RankSampler(self.frozen_config, self._progress)

    def __setattr__(self, name: str, value: object) -> None:
        is_property = isinstance(getattr(type(self), name, None), property)
        is_of_subclass = (
            type(self) is not Loader and name not in inspect.signature(Loader).parameters
        )
        if not (is_property or is_of_subclass or name.startswith("_")):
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
        if self._origin.has_new_transform():
            self._set_transforms(self._origin.transforms.transform)
        return self._batches()

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch.

        Args:
            epoch: From 0 on. A position that was restored within this epoch is kept, and one at
                its end leaves the pass empty.
        """
        self._progress.set_epoch(epoch)

    def set_transforms(self, transforms: object) -> None:
        """Use another recipe from the next batch on. The order and the position stay.

        Args:
            transforms: As for the constructor.
        """
        self._set_transforms(transforms)
        self._origin = replace(self._origin, follows_transform=False)

    def _set_transforms(self, transforms: object) -> None:
        config = self.frozen_config
        recipe, output_format = config.recipe, config.delivery.output_format
        native = native_transforms(transforms, recipe.dtype, recipe.targets, output_format)
        if tiling_of(native) != tiling_of(recipe.transforms):
            raise OptionError("Other Tiles would give other samples; make a new loader for them.")
        self._use_recipe(config.with_recipe(transforms=native, arrivals={}))

    def state_dict(self) -> JsonObject:
        """The position after the last batch delivered. Any rank's state restores all ranks."""
        return self._progress.state(self.frozen_config.state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass deliver what was left, under any batch size and world size.

        Args:
            state: What `state_dict` gave, on a loader with the same store, seed and order.
        """
        config = self.frozen_config
        self._origin.check_not_updated_since(state)
        cursor = saved_cursor(state, config.state())
        # A sampler's epoch is known only once it begins.
        if isinstance(config.schedule, ShuffleSchedule):
            check_position(config.schedule, cursor.position)
        self._progress.restore(cursor)

    def close(self) -> None:
        """Release the threads and the GPU memory. Batches already delivered stay valid."""
        self._closed = True
        self._engine.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        train = self.frozen_config.batching.train
        return f"Loader({self._origin}, batch_size={self.batch_size}, train={train})"

    def __getstate__(self) -> dict[str, object]:
        """A copy has no thread, no pass under way, and no twin on the other ranks."""
        return {**vars(self), "_engine": copy.copy(self._engine), "_passes": Passes(agreement=None)}

    def _use_recipe(self, config: Config) -> None:
        """Compile and try the recipe now, so that a bad one is refused now and not in mid-epoch."""
        compiled = compile_config(config)
        # A sampler may leave out the images that a crop cannot fit, so they are not checked ahead.
        if isinstance(config.schedule, ShuffleSchedule) and config.schedule.epoch_length:
            with naming_damage(self._origin.readers):
                compiled.sections[0].pipeline.check_sizes(self._ordering.indices)
        warn_of_unpaired_flips(compiled.operations, config.recipe.targets.spatial)
        if compiled.pipeline.backend.device == "gpu" and compiled.has(ops.Displace):
            devices.need_npp()
        say_which_steps_are_python(compiled, self._said)
        self._engine.configure(config, compiled)

    def _batches(self) -> Iterator[FinishedBatch]:
        engine, asked_at = self._engine, time.perf_counter()
        engine.config.source.check_unchanged(every_file=True)
        with self._passes.open(engine.config, self._progress) as this_pass, engine.one_pass():
            for _ in range(this_pass.length):
                self._check_open()
                this_pass.before_step()
                with engine.timeline.span("waiting for data"), naming_damage(self._origin.readers):
                    step, batch = engine.take(
                        this_pass.steps,
                        this_pass.sharding,
                        this_pass.cursor,
                        this_pass.largest_batch,
                    )
                this_pass.after_step(step)
                given_at = time.perf_counter()
                engine.stats.add_batch(len(step.rows), given_at - asked_at)
                yield batch
                asked_at = time.perf_counter()
                engine.stats.seconds += asked_at - given_at
        this_pass.finish()

    def _check_open(self) -> None:
        if self._closed:
            raise OptionError("This loader has been closed; make a new one.")


def copy_of(loader: Loader, config: Config, timeline: Timeline) -> Loader:
    """A loader with these settings, which goes on from the same position by itself."""
    config = replace(config.with_hardware(device=loader.device), schedule=config.schedule.copy())
    engine = Engine(config, Stats(), timeline)
    engine.stats.path = loader.stats.path
    other = copy.copy(loader)
    vars(other).update(_engine=engine, _progress=copy.copy(loader.sampler.progress))
    return other
