"""Lowering a list of transforms to a graph of operations, and checking that they fit together."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.fields import Size
from dali_pipes.ir import Choice, ImageSpec, Node, OpGraph, ops, output_of, walk
from dali_pipes.ir.policies import unfolded
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.containers import (
    OnAllImages,
    RandomApply,
    RandomBranch,
    RandomChoice,
    RandomOrder,
    Views,
)
from dali_pipes.transforms.python import LiveItem, PythonStep

#: From all of each sample's random numbers: its branch of a choice, or whether a step acts on it.
_PerSample = Callable[[BatchRng], np.ndarray]


def lower(
    transforms: Sequence[Transform],
    stored: ImageSpec,
    sideways: bool,
    channels: int,
    output: ops.Normalize,
    arrivals: Mapping[str, ImageSpec],
) -> OpGraph:
    """From images as they are `stored` to upright ones with these channels, in `output`'s form.

    `arrivals` has what Python steps have been seen to give, by the names of their nodes.
    """
    trunk = _Sequence("", stored, arrivals)
    if sideways:
        trunk.add(ops.Transpose(), "upright", "Transpose")
    if stored.channels != channels and not stored.dense:
        trunk.add(ops.Gray(channels), "mode", "to RGB" if channels == 3 else "to gray")
    views = next((transform for transform in transforms if isinstance(transform, Views)), None)
    views_index = transforms.index(views) if views else len(transforms)
    trunk.extend(transforms[:views_index])
    if views is None:
        return _checked(OpGraph(stored, trunk.finished(output)))
    branches = []
    for number, view in enumerate(views.views):
        branch = _Sequence(f"view{number}.", trunk.spec, arrivals)
        branch.extend(view)
        if _mixes(branch.nodes):
            raise OptionError(
                "Views share one target, so put MixUp and CutMix before or after Views."
            )
        branch.scope += "then."
        branch.extend(transforms[views_index + 1 :])
        branches.append(branch.finished(output))
    return _checked(OpGraph(stored, trunk.nodes, tuple(branches)))


class _Sequence:
    """Collects nodes that run one after another. `scope` starts each one's name."""

    def __init__(self, scope: str, spec: ImageSpec, arrivals: Mapping[str, ImageSpec]) -> None:
        self.scope, self._input, self._arrivals = scope, spec, arrivals
        self.nodes: tuple[Node[ops.Op], ...] = ()
        self._seen: Counter[str] = Counter()

    @property
    def spec(self) -> ImageSpec:
        return output_of(self.nodes, self._input)

    def extend(self, transforms: Iterable[Transform], when: _PerSample | None = None) -> None:
        """With `when`, the transforms act only on some samples."""
        for transform in transforms:
            if transform.as_python and self._needs_uint8_again(transform):
                transform = transform.as_python
            if isinstance(transform, PythonStep | LiveItem):
                self._add_python(transform, when)
                continue
            if isinstance(transform, OnAllImages):
                self._add_for_all_images(transform, when)
                continue
            title = type(transform).__name__
            name = self._name(title)
            if when and not self._has_python(transform):
                pick = partial(_first_branch_where, when)
                self._add_choice(RandomApply([transform]), name, title, pick)
            elif isinstance(transform, RandomBranch):
                self._add_choice(transform, name, title, when=when)
            elif isinstance(transform, RandomOrder):
                self._add_orders(transform.transforms, name, title, when)
            else:
                for number, op in enumerate(transform.to_ops(self.spec)):
                    is_geometry = isinstance(op, ops.GeometryOp)
                    self.add(op, f"{name}.{number}" if is_geometry else name, title)

    def add(self, op: ops.Op, name: str, title: str) -> None:
        if self.spec.dense:
            _check_dense(op, title)
        if op.takes == "uint8" and self.spec.is_float:
            raise OptionError(
                f"{title} works on uint8 images; put it before Normalize, RandomErasing and MixUp."
            )
        if op.takes == "float":
            self.to_float()
        node = Node(op, name, (title,), self.spec)
        if _mixes([node]):  # once a batch, and alike in all views, since they have one target
            node = replace(node, shared_name=re.sub(r"^view\d+\.", "", name))
        if any(_moves_margins(inner.op) for inner in walk([node])):
            self.nodes = tuple(map(_without_margin, self.nodes))
        is_policy = isinstance(op, ops.Adjust) and not op.keeps_targets and not op.chains
        if is_policy and self.spec.has_spatial_targets:
            self.nodes = (*map(_without_margin, self.nodes), *unfolded(node))
        else:
            self.nodes += (node,)

    def to_float(self) -> None:
        if not self.spec.is_float:
            self.add(ops.Normalize(), self._name("float"), "to float32")

    def finished(self, output: ops.Normalize) -> tuple[Node[ops.Op], ...]:
        """The nodes, ending in the output's type and order. A last Normalize writes those too."""
        if self.spec.is_finished:
            return self.nodes
        last = self.nodes[-1].op if self.nodes else None
        if isinstance(last, ops.Normalize):
            op = replace(output, mean=last.mean, std=last.std)
            return *self.nodes[:-1], replace(self.nodes[-1], op=op)
        self.add(output, self._name("output"), f"to {output.dtype}")
        return self.nodes

    def _name(self, kind: str) -> str:
        """A name that stays the same when transforms of other kinds come or go."""
        self._seen[self.scope + kind] += 1
        return f"{self.scope}{kind}{self._seen[self.scope + kind]}"

    def _has_python(self, transform: Transform) -> bool:
        if isinstance(transform, RandomBranch):
            recipes = [recipe for _, recipe in transform.branches()]
        elif isinstance(transform, RandomOrder):
            recipes = transform.transforms
        else:
            return isinstance(transform, PythonStep) or self._needs_uint8_again(transform)
        return any(map(self._has_python, itertools.chain(*recipes)))

    def _needs_uint8_again(self, twin: Transform) -> bool:
        """Whether the images have become floats, which only torchvision's original takes."""
        if twin.as_python is None or isinstance(twin, Views):
            return False
        if not self.spec.is_float or self.spec.dense:
            return False
        return any(op.takes == "uint8" for op in twin.to_ops(self.spec))

    def _add_for_all_images(self, transform: OnAllImages, when: _PerSample | None) -> None:
        first = len(self.nodes)
        self.extend(transform.transforms, when)
        for node in walk(self.nodes[first:]):
            if isinstance(node.op, ops.Python):
                raise OptionError(f"{node.title} runs as Python, so OnAllImages cannot repeat it.")
        self.nodes = (*self.nodes[:first], *map(_for_all_images, self.nodes[first:]))

    def _add_python(self, step: PythonStep | LiveItem, when: _PerSample | None) -> None:
        name = self._name("Python")
        (op,) = step.to_ops(self.spec)
        assert isinstance(op, ops.Python)
        guess = op.result
        if when:  # the other samples stay as they are
            guess = replace(guess, channels=self.spec.channels)
        self.add(replace(op, result=self._arrivals.get(name, guess), when=when), name, step.title)

    def _add_in_turn(
        self, transform: RandomBranch, pick: _PerSample, when: _PerSample | None
    ) -> None:
        """A choice with Python in it, which DALI cannot run as one.

        Its branches follow each other instead, and each acts only on the samples that took it.
        """
        first = len(self.nodes)
        for number, (_, recipe) in enumerate(transform.branches()):
            self.extend(recipe, partial(_took_branch, pick, number, when))
        if _mixes(self.nodes[first:]):
            raise OptionError(
                "MixUp and CutMix are chosen once a batch, so they cannot share a "
                f"{type(transform).__name__} with a Python step."
            )

    def _add_orders(
        self, recipes: Sequence[Sequence[Transform]], name: str, title: str, when: _PerSample | None
    ) -> None:
        """As many rounds as recipes. In each, a sample takes the next one of its own order."""

        def size_after(order: Iterable[Sequence[Transform]]) -> Size | None:
            trial = _Sequence("", start, {})
            trial.extend(itertools.chain(*order))
            if _mixes(trial.nodes):
                raise OptionError(f"MixUp and CutMix cannot stand inside {title}.")
            return trial.spec.size

        start, count = self.spec, len(recipes)
        # The size is known if all orders give one. Only so many can be tried.
        orders: Iterable[Iterable[Sequence[Transform]]] = (
            itertools.permutations(recipes) if count < 6 else [[recipe] for recipe in recipes]
        )
        sizes = set(map(size_after, orders))
        for turn in range(count):
            pick = partial(_turn_of, name, count, turn)
            self._add_choice(RandomChoice(list(recipes)), f"{name}.{turn}", title, pick, when)
        if any(map(self._has_python, itertools.chain(*recipes))):
            return
        if len(sizes) == 1 and self.spec.size not in sizes:
            # This crop changes nothing, but tells later transforms the size.
            whole = ops.Crop(lambda random, sizes: (0, sizes), sizes.pop())
            self.add(whole, f"{name}.size", title)

    def _add_choice(
        self,
        transform: RandomBranch,
        name: str,
        title: str,
        pick: _PerSample | None = None,
        when: _PerSample | None = None,
    ) -> None:
        weights, recipes = zip(*transform.branches(), strict=True)
        if self._has_python(transform):
            self._add_in_turn(transform, pick or partial(_drawn_branch, name, weights), when)
            return
        scopes = [f"{name}.{number}." for number in range(len(recipes))]
        branches = [_Sequence(scope, self.spec, self._arrivals) for scope in scopes]
        for branch, recipe in zip(branches, recipes, strict=True):
            branch.extend(recipe)
        if any(branch.spec.is_float for branch in branches):
            for branch in branches:
                branch.to_float()
        if len({(branch.spec.channels, branch.spec.normalized) for branch in branches}) > 1:
            raise OptionError(
                f"{title} would give some images other channels or units than the rest; "
                "use Grayscale(3) or RandomGrayscale, and put Normalize after it."
            )
        inner = dict.fromkeys(node.title for branch in branches for node in branch.nodes)
        choice = Choice(tuple(branch.nodes for branch in branches), weights, pick)
        self.add(choice, name, f"{title}({', '.join(inner)})")


def _for_all_images(node: Node[ops.Op]) -> Node[ops.Op]:
    op = node.op
    if isinstance(op, Choice):
        op = replace(op, branches=tuple(tuple(map(_for_all_images, one)) for one in op.branches))
    return replace(node, op=op, is_for_all_images=True)


def _drawn_branch(name: str, weights: Sequence[float], random: BatchRng) -> np.ndarray:
    return random.stream(name).weighted(weights)


def _took_branch(
    pick: _PerSample, number: int, when: _PerSample | None, random: BatchRng
) -> np.ndarray:
    took: np.ndarray = pick(random) == number
    return took & when(random) if when else took


def _first_branch_where(when: _PerSample, random: BatchRng) -> np.ndarray:
    return np.where(when(random), 0, 1)


def _moves_margins(op: ops.Op) -> bool:
    """Whether padding that came before no longer lies just right of the image and below it."""
    if isinstance(op, ops.Pad):
        return not op.is_margin
    if isinstance(op, ops.FilterObjects):
        return op.crops
    return op.moves_pixels and not isinstance(op, ops.Clamp | ops.TargetStyle)


def _without_margin(node: Node[ops.Op]) -> Node[ops.Op]:
    if not isinstance(node.op, ops.Pad):
        return node
    return replace(node, op=replace(node.op, is_margin=False))


def _turn_of(name: str, count: int, turn: int, random: BatchRng) -> np.ndarray:
    return random.stream(name).uniform(shape=(count,)).argsort(1)[:, turn]


def _check_dense(op: ops.Op, title: str) -> None:
    if op.takes == "uint8":
        raise OptionError(
            f"{title} works on 8-bit colours, but this store's images are dense values; use "
            "geometric transforms and Normalize."
        )
    if isinstance(op, ops.Warp) and not op.is_affine:
        raise OptionError(f"{title} cannot move dense values; use RandomAffine.")
    if isinstance(op, ops.Warp) and (op.interpolation == "bicubic" or len(set(op.fill)) > 1):
        raise OptionError(
            f"On dense values {title} takes one fill for all channels, and the interpolation "
            "'nearest' or 'bilinear'."
        )


def _mixes(nodes: Iterable[Node[ops.Op]]) -> list[ops.Mix]:
    return [node.op for node in walk(nodes) if isinstance(node.op, ops.Mix)]


def _checked(graph: OpGraph) -> OpGraph:
    if _mixes(graph.nodes[len(graph.trunk) :]) and len({spec.size for spec in graph.outputs}) > 1:
        raise OptionError("MixUp and CutMix after Views need views of one size; put them before.")
    if len({(mix.num_classes, mix.label_smoothing, mix.fields) for mix in _mixes(graph.nodes)}) > 1:
        raise OptionError(
            "Give MixUp and CutMix the same num_classes and label_smoothing, and fields."
        )
    return graph
