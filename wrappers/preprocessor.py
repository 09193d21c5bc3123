"""`preprocessor`: a recipe as a function of one image, for serving a trained model."""

import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from dali_pipes.aliases import StrPath
from dali_pipes.converters.writing.images import Settings
from dali_pipes.converters.writing.reuse import image_settings_of
from dali_pipes.errors import OptionError, one_of
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import ShuffleSchedule, Step
from dali_pipes.store import CHANNELS, Store, as_store
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.compat.recipes import translated
from dali_pipes.wrappers.compiler import type_name
from dali_pipes.wrappers.config import Batching, Config, Delivery, Hardware, compile_config
from dali_pipes.wrappers.python_steps.collating import in_loaders_form
from dali_pipes.wrappers.python_steps.images import Handed, Opener
from dali_pipes.wrappers.python_steps.jobs import Functions, Job, Reply, work
from dali_pipes.wrappers.python_steps.layout import TargetLayout
from dali_pipes.wrappers.python_steps.live import ItemForm, LiveSource, image_spec
from dali_pipes.wrappers.python_steps.planner import Planner
from dali_pipes.wrappers.python_steps.results import WrongGuessError
from dali_pipes.wrappers.recipe import Recipe
from dali_pipes.wrappers.runtime.pixels import pixels_from
from dali_pipes.wrappers.runtime.targets import Targets

_CPU = torch.device("cpu")
_OF_A_FOLDER = Settings(None, "auto", exif="apply", alpha="white")


def preprocessor(
    recipe: object,
    like: Store | StrPath | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    mode: str | None = None,
) -> Callable[[Any], Any]:
    """A function from one image to the `C×H×W` tensor that a loader on the CPU gives for it.

    It takes a path, a file's bytes, a PIL image or an array. Several threads may call it at once.
    It writes nothing, and can be pickled with a model, without its store.

    Args:
        recipe: As the `transforms` of `Loader`. With `Views`, the function gives a tuple.
        like: The store that the model was trained on, or its path. Images are turned, laid on
            white, shrunk and compressed as its images were. By default as for a `"folder"`.
        dtype: As for `Loader`.
        mode: `"RGB"` or `"L"`. By default the store's, and without one `"RGB"`.

    Examples:
        >>> prepare = dp.preprocessor([T.Resize(256), T.CenterCrop(224)], like="stores/train")
        >>> logits = model(prepare("photo.jpg")[None])
    """
    settings, stores_mode = _OF_A_FOLDER, "RGB"
    if like is not None:
        store = as_store(like)
        images = store.source.images
        if images.is_video or images.form.is_dense:
            raise OptionError(
                f"preprocessor is for 8-bit images, but {store.source.title} holds "
                f"{images.form.contents}."
            )
        all_settings = {image_settings_of(reader.manifest) for reader in store.readers}
        if len(all_settings) > 1:
            raise OptionError("like joins stores that were converted differently; pass one.")
        settings, stores_mode = all_settings.pop(), images.mode
    channels = CHANNELS[one_of("mode", mode or stores_mode, CHANNELS)]
    opener = Opener(replace(settings, in_memory=True), channels)
    return _Preprocessor(translated(recipe, type_name(dtype), None), opener, dtype)


class _Preprocessor:
    """A call borrows an idle pipeline, or makes one, so no thread waits for another."""

    def __init__(self, transforms: Sequence[Transform], opener: Opener, dtype: torch.dtype) -> None:
        self._transforms, self._opener, self._dtype = transforms, opener, dtype
        #: By the process that has made them, and by what they take.
        self._idle: defaultdict[tuple[int, ImageSpec], list[_OneImage]] = defaultdict(list)
        #: Random transforms draw as for this position in an epoch.
        self._positions = itertools.count()
        compiled = compile_config(self._config(ImageSpec(opener.channels or 3, None, (1, 1))))
        if compiled.can_mix or compiled.has(ops.Join):
            raise OptionError("A preprocessor has one image, so it cannot mix or join several.")

    def __reduce__(self) -> tuple[object, ...]:
        return _Preprocessor, (self._transforms, self._opener, self._dtype)

    def __call__(self, image: object) -> Any:
        handed = self._opener.handed(image, is_last=False)
        spec = replace(image_spec(handed), size=None, smallest=(1, 1))
        idle = self._idle[os.getpid(), spec]
        try:
            pipeline = idle.pop()
        except IndexError:
            pipeline = _OneImage(self._config(spec))
        result = pipeline.run(handed, next(self._positions))
        idle.append(pipeline)
        return result

    def _config(self, spec: ImageSpec) -> Config:
        form = ItemForm(spec, TargetLayout("tuple", ()), {})
        source = LiveSource("image", 1, _as_item, self._opener, form)
        return Config(
            source,
            streams=(),
            schedule=ShuffleSchedule(1, None, 1, False, 0),
            batching=Batching(1, False, False, False, 0, 1),
            recipe=Recipe(self._transforms, Targets(source, (), None, None), dtype=self._dtype),
            delivery=Delivery(None, None, False, "TCHW"),
            hardware=Hardware(_CPU, num_threads=1),
        )


class _OneImage:
    """Runs a recipe on the calling thread, Python steps included."""

    def __init__(self, config: Config) -> None:
        self._resources = ExitStack()
        weakref.finalize(self, _close, self._resources, os.getpid())
        self._configure(config)

    def run(self, image: Handed, position: int) -> object:
        step = Step(0, position, position + 1, np.array([position]), np.zeros(1, np.int64))
        for guesses in itertools.count(1):
            try:
                batch = self._planner.arrived([step], [image])
                break
            except WrongGuessError as wrong:
                wrong.check_count(guesses, len(self._compiled.python_steps))
                self._configure(self._config.with_arrivals(wrong.arrivals))
        outputs = self._planner.run(self._compiled, batch)
        pixels = pixels_from(self._compiled, _CPU, batch, outputs, nullcontext)
        views: list[object] = [images[0] for images in pixels.views]
        for view, (finished,) in batch.from_python.finished.items():
            views[view] = in_loaders_form(finished, self._config.recipe.dtype, False)
        return tuple(views) if self._compiled.pipeline.graph.views else views[0]

    def _configure(self, config: Config) -> None:
        self._resources.close()
        self._config, self._compiled = config, compile_config(config)
        run_job = partial(_work_here, self._compiled.functions)
        self._planner = Planner(config, self._compiled, run_job, nullcontext, self._resources)


def _as_item(image: Handed) -> tuple[Handed]:
    return (image,)


def _work_here(functions: Functions, job: Job, *names: object) -> Reply:
    return work(functions, job, is_worker=False)


def _close(resources: ExitStack, process: int) -> None:
    if os.getpid() == process:  # a forked child has none of DALI's threads
        resources.close()
