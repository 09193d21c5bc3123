"""Turning a list of transforms into as few stages as give the same result."""

import re
from collections import Counter

from dali_pipes.errors import OptionError
from dali_pipes.graph.followers import Followers
from dali_pipes.graph.layout import Output, Scaling, Transposing
from dali_pipes.graph.operators import Choice, PixelStage
from dali_pipes.graph.stage import Stage
from dali_pipes.graph.window import Window
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Form, Geometry, Transform
from dali_pipes.transforms.containers import Choosing, Recipe, Views, flattened
from dali_pipes.transforms.geometry import Transpose
from dali_pipes.transforms.mixing import Mixer
from dali_pipes.transforms.normalize import Normalize
from dali_pipes.transforms.pixels import Pixels
from dali_pipes.transforms.warps import Warp


class Chain:
    """Stages that run one after another. `scope` keeps their names apart from other chains'."""

    def __init__(self, scope: str, form: Form) -> None:
        self.scope = scope
        self.stages: list[Stage] = []
        self._start = form
        self._seen: Counter[str] = Counter()

    @property
    def form(self) -> Form:
        return self.stages[-1].form if self.stages else self._start

    def name(self, kind: str) -> str:
        """A name that stays the same when transforms of other kinds come or go."""
        self._seen[self.scope + kind] += 1
        return f"{self.scope}{kind}{self._seen[self.scope + kind]}"

    def extend(self, recipe: Recipe) -> None:
        for transform in recipe:
            name = self.name(type(transform).__name__)
            if isinstance(transform, Geometry):
                self._add_moves(name, transform)
            elif isinstance(transform, Transpose):
                self.stages.append(Transposing(name, self.form))
            elif isinstance(transform, Normalize):
                self._add_normalize(name, transform)
            elif isinstance(transform, Pixels):
                self._add_pixels(name, transform)
            elif isinstance(transform, Choosing):
                self._add_choice(name, transform)
            else:
                raise OptionError(
                    f"{type(transform).__name__} can stand only once in a recipe, and not inside "
                    "another transform."
                )

    def finish(self, output: Output) -> None:
        """End in the output's type and order, within the last Normalize if that comes last."""
        last = self.stages[-1] if self.stages else None
        if not isinstance(last, Scaling):
            last = self._add_scaling(Scaling(self.name("output"), self.form))
        last.output = output
        if last.ends:
            last.ends.encoding = last.encoding

    def _add_moves(self, name: str, transform: Geometry) -> None:
        for number, move in enumerate(transform._moves(self.form)):
            window = self.stages[-1] if self.stages else None
            if not (isinstance(window, Window) and window.accepts(move)):
                window = Window(self.name("window"), self.form)
                self.stages.append(window)
            window.add(f"{name}.{number}", transform, move)

    def _add_normalize(self, name: str, transform: Normalize) -> None:
        if self.form.white != 1:
            raise OptionError(
                "Normalize gives fractions, which dtype=torch.uint8 cannot hold; "
                "drop one of the two."
            )
        mean = arguments.per_channel(transform, "mean", transform.mean, self.form.channels)
        std = arguments.per_channel(transform, "std", transform.std, self.form.channels)
        self._add_scaling(Scaling(name, self.form, (mean, std)))

    def _add_pixels(self, name: str, transform: Pixels) -> None:
        if transform._takes == "bytes" and self.form.real:
            raise OptionError(
                f"{type(transform).__name__} works on uint8 images; put it before Normalize, "
                "RandomErasing and MixUp."
            )
        if transform._takes == "reals":
            self._make_real()
        self.stages.append(PixelStage(name, self.form, transform, _shared(name, transform)))

    def _add_choice(self, name: str, transform: Choosing) -> None:
        weights, chains = [], []
        for number, (weight, recipe) in enumerate(transform._options()):
            weights.append(weight)
            chains.append(Chain(f"{name}.{number}.", self.form))
            chains[-1].extend(recipe)
        if any(chain.form.real for chain in chains):
            for chain in chains:
                chain._make_real()
        forms, options = [c.form for c in chains], [c.stages for c in chains]
        self.stages.append(Choice(name, forms, options, weights, _shared(name, transform)))

    def _make_real(self) -> None:
        if not self.form.real:
            self._add_scaling(Scaling(self.name("reals"), self.form))

    def _add_scaling(self, scaling: Scaling) -> Scaling:
        before = self.stages[-1] if self.stages else None
        if isinstance(before, Window):
            before.ends_later, before.encoding, scaling.ends = True, scaling.encoding, before
        self.stages.append(scaling)
        return scaling


def branch_out(trunk: Chain, recipe: Recipe, output: Output) -> list[Chain]:
    """Extend `trunk` up to the recipe's `Views`, and give a finished chain for each view.

    Without `Views`, the trunk itself is finished and there are no others.
    """
    at = next((i for i, transform in enumerate(recipe) if isinstance(transform, Views)), None)
    trunk.extend(recipe[:at])
    views = None if at is None else recipe[at]
    if at is None or not isinstance(views, Views):
        trunk.finish(output)
        return []
    if mixers([views]):
        raise OptionError("Views share one target, so put MixUp and CutMix before or after Views.")
    chains = []
    for number, view in enumerate(views.views):
        chains.append(chain := Chain(f"view{number}.", trunk.form))
        chain.extend(view)
        chain.scope += "then."
        chain.extend(recipe[at + 1 :])
        chain.finish(output)
    if mixers(recipe[at + 1 :]) and len({chain.form.size for chain in chains}) > 1:
        raise OptionError("MixUp and CutMix after Views need views of one size; put them before.")
    return chains


def check_followers(recipe: Recipe, followers: Followers) -> None:
    """Refuse a recipe under which masks, boxes or points would no longer fit the pixels."""
    at = next(
        (i for i, transform in enumerate(recipe) if isinstance(transform, Views)), len(recipe)
    )
    for transform in flattened(recipe):
        name = type(transform).__name__
        if transform._needs_objects and not followers.objects:
            raise OptionError(
                f"{name} needs boxes; ask an annotated store for the target 'objects'."
            )
        if followers and not transform._carries_targets:
            raise OptionError(
                f"Masks, boxes and points cannot follow {name}, as in torchvision; use "
                "ColorJitter, RandomPhotometricDistort or RandomAffine."
            )
    for transform in flattened(recipe[at:] if followers else ()):
        if isinstance(transform, Geometry | Warp | Transpose):
            raise OptionError(
                f"Views share one target, so {type(transform).__name__} must come before Views."
            )


def mixers(recipe: Recipe) -> list[Mixer]:
    return [transform for transform in flattened(recipe) if isinstance(transform, Mixer)]


def _shared(name: str, transform: Transform) -> str | None:
    """Mixing draws once for the batch, and alike in all views, which have one target."""
    return re.sub(r"^view\d+\.", "", name) if mixers([transform]) else None
