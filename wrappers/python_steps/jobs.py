"""What a worker does: it takes each sample of a job through a run of Python steps."""

import pickle
import random
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from dali_pipes.converters.adapters.items import split_item
from dali_pipes.errors import DaliPipesError, SourceError
from dali_pipes.fields import Kind, describe
from dali_pipes.ir.ops import Calling
from dali_pipes.ir.spec import HeldAs
from dali_pipes.wrappers.python_steps import albumentations, images, moved
from dali_pipes.wrappers.python_steps.images import Handed
from dali_pipes.wrappers.python_steps.layout import TargetLayout

#: The user's functions by their `id`, which is the same in a forked process.
Functions = Mapping[int, Callable[..., Any]]


class Call(NamedTuple):
    """An `ops.Python` without what cannot be pickled."""

    function: int
    calling: Calling
    held_as: HeldAs
    as_float: bool
    takes_as_is: bool
    is_joint: bool


@dataclass
class Sample:
    #: `H×W×C` pixels from DALI, or what a live dataset's `fetch` takes.
    image: Any
    #: For each call, its seed, or None if it does not act on this sample.
    seeds: list[int | None]
    #: By the field's name, where a call takes or makes targets.
    targets: dict[str, Any] = field(default_factory=dict)


class Job(NamedTuple):
    calls: Sequence[Call]
    samples: Sequence[Sample]
    layout: TargetLayout
    #: The spatial targets, and those of them that native transforms must be able to move.
    spatial: Sequence[Kind]
    to_write: Sequence[Kind]
    #: Whether joint functions get torchvision's types.
    tv_tensors: bool
    is_last: bool
    is_dense: bool
    #: What white is in DALI's floats.
    white: int
    #: Set for a live dataset.
    opener: images.Opener | None


class Result(NamedTuple):
    image: Handed
    targets: dict[str, Any]
    moved: moved.MovedSample | None


class Failure(NamedTuple):
    sample: int
    call: int
    #: The class of the user's exception. None where this package has refused a value.
    kind: type[BaseException] | None
    text: str


class Reply(NamedTuple):
    results: list[Result]
    #: The time of each call, over all samples.
    seconds: list[float]
    failure: Failure | None = None


def work(functions: Functions, job: Job, is_worker: bool = True) -> Reply:
    """Only in a worker are the global generators seeded."""
    reply = Reply([], [0.0] * len(job.calls))
    for number, sample in enumerate(job.samples):
        passage = _Passage(job, sample)
        index = 0
        try:
            for index, (call, seed) in enumerate(zip(job.calls, sample.seeds, strict=True)):
                if seed is not None:
                    start = time.perf_counter()
                    if is_worker:
                        seed_generators(seed)
                    passage.through(call, functions[call.function])
                    reply.seconds[index] += time.perf_counter() - start
            reply.results.append(passage.result())
        except Exception as error:
            if not is_worker:
                raise
            return reply._replace(results=[], failure=failure_of(error, number, index))
    return reply


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    albumentations.seed(seed)


def failure_of(error: Exception, sample: int, call: int) -> Failure:
    """Call it while the error is being handled."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").startswith("dali_pipes.")
    if is_ours and isinstance(error, DaliPipesError):
        return Failure(sample, call, None, str(error))
    kind: type[BaseException] = type(error)
    try:
        pickle.dumps(kind)
    except Exception:  # a class that was defined inside a function
        kind = Exception
    return Failure(sample, call, kind, traceback.format_exc())


class _Passage:
    """One sample on its way through the calls."""

    def __init__(self, job: Job, sample: Sample) -> None:
        self._job, self._image, self._targets = job, sample.image, sample.targets
        #: Whether the image is still DALI's array, or still a live dataset's own value.
        self._is_from_dali, self._is_item = True, False
        self._has_new_targets = False
        #: Whether the last step had asked for an array, which a torchvision recipe never holds.
        self._was_given_array = False
        #: The size for which the spatial targets hold, where a step without them must keep it.
        self._size: tuple[int, ...] | None = None
        if job.calls[0].calling != "row":
            self._size = sample.image.shape[:2]
            if job.white != 1 and sample.image.dtype != np.uint8:
                self._image = sample.image / job.white

    def through(self, call: Call, function: Callable[..., Any]) -> None:
        if call.calling == "row":
            self._image, target = split_item(function(self._image))
            self._targets = self._job.layout.unpack(target)
            self._is_from_dali, self._is_item, self._has_new_targets = False, True, True
            return

        image = self._image_for(call)
        if self._size is None and self._job.spatial:
            self._size = images.size_of(image)
        if call.calling == "albumentations":
            kinds = [kind for kind in self._job.spatial if kind.name in self._targets]
            self._image = albumentations.call(function, image, kinds, self._targets)
        elif call.is_joint:
            self._image = self._call_with_targets(call, function, image)
        else:
            self._image = function(image)
        self._is_from_dali = self._is_item = False
        self._was_given_array = call.held_as == "numpy"
        if call.is_joint:
            self._size, self._has_new_targets = images.size_of(self._image), True
        elif self._job.spatial:
            self._check_size()

    def result(self) -> Result:
        job = self._job
        if self._is_from_dali:
            image = images.from_pixels(self._image)
        elif self._is_item and job.opener:
            image = job.opener.handed(self._image, job.is_last)
        else:
            image = images.handed(self._image, job.is_last, job.is_dense)
        if job.white != 1 and image.is_float and not image.is_finished:
            image = image._replace(data=image.data * job.white)
        takes_targets = any(call.is_joint for call in job.calls) or self._has_new_targets
        if not (takes_targets and job.to_write):
            return Result(image, self._targets, None)
        if image.size is None:
            raise SourceError(f"it gave no single image, which {job.to_write[0].name!r} needs")
        is_live = job.opener is not None
        sample = moved.written(job.to_write, self._targets, image.size, allows_other_keys=is_live)
        return Result(image, self._targets, sample)

    def _image_for(self, call: Call) -> object:
        image = self._image
        if self._is_item and self._job.opener:
            image = self._job.opener.opened(image)
        if self._is_from_dali or not call.takes_as_is:
            return images.converted(image, call.held_as, call.as_float)
        if self._was_given_array and isinstance(image, np.ndarray):
            return images.converted(image, "pil" if image.dtype == np.uint8 else "tensor", False)
        return image

    def _call_with_targets(self, call: Call, function: Callable[..., Any], image: object) -> object:
        targets, layout = self._targets, self._job.layout
        if call.calling == "tv_tensors" or self._job.tv_tensors:
            image, targets = _as_tv_tensors(image, targets, self._job.spatial)
        returned = function(image, layout.pack(targets))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise SourceError(f"it gave {describe(returned)}, not a pair (image, target)")
        self._targets = layout.unpack(returned[1])
        return returned[0]

    def _check_size(self) -> None:
        size = images.size_of(self._image)
        if size == self._size:
            return
        assert self._size
        found = f"{size[0]}×{size[1]} pixels" if size else "several images"
        raise SourceError(
            f"it turned {self._size[0]}×{self._size[1]} pixels into {found}, so "
            f"{self._job.spatial[0].name!r} would no longer fit. Use a native transform, "
            "Albumentations, or T.Python(function, joint=True), which move both"
        )


def _as_tv_tensors(
    image: object, targets: dict[str, Any], kinds: Sequence[Kind]
) -> tuple[object, dict[str, Any]]:
    from torchvision import tv_tensors

    sizes, wrapped = [images.size_of(image)], dict(targets)
    for kind in kinds:
        value = targets.get(kind.name)
        if value is None or isinstance(value, tv_tensors.TVTensor):
            continue
        if kind.has_boxes and isinstance(value["boxes"], tv_tensors.TVTensor):
            continue
        if not kind.has_boxes:
            value = torch.as_tensor(kind.parse(value))
        (wrapped[kind.name],) = kind.to_tv_tensors([value], sizes, tv_tensors)  # type: ignore[arg-type]
    return (tv_tensors.Image(image) if isinstance(image, torch.Tensor) else image), wrapped
