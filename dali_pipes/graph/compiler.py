"""Turning a list of transforms into as few stages as give the same result."""

from collections import Counter
from collections.abc import Sequence

from dali_pipes.errors import OptionError
from dali_pipes.graph.layout import Output, Scaling, Transposing
from dali_pipes.graph.stage import Stage
from dali_pipes.graph.window import Window
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Form, Geometry, Transform
from dali_pipes.transforms.geometry import Transpose
from dali_pipes.transforms.normalize import Normalize


class Chain:
    """Stages that run one after another. `scope` keeps their names apart from other chains'."""

    def __init__(self, scope: str, form: Form, output: Output) -> None:
        self.scope, self.output = scope, output
        self.stages: list[Stage] = []
        self._start = form
        self._seen: Counter[str] = Counter()

    @property
    def form(self) -> Form:
        return self.stages[-1].form if self.stages else self._start

    def name(self, kind: str) -> str:
        """A name that stays the same when transforms of other kinds come or go."""
        self._seen[kind] += 1
        return f"{self.scope}{kind}{self._seen[kind]}"

    def extend(self, transforms: Sequence[Transform]) -> None:
        for transform in transforms:
            name = self.name(type(transform).__name__)
            if isinstance(transform, Geometry):
                self._add_moves(name, transform)
            elif isinstance(transform, Transpose):
                self.stages.append(Transposing(name, self.form))
            elif isinstance(transform, Normalize):
                self._add_normalize(name, transform)
            else:
                raise OptionError(f"{transform!r} is not one of dali_pipes.transforms.")

    def finish(self) -> None:
        """End in the output's type and order, within the last Normalize if that comes last."""
        last = self.stages[-1] if self.stages else None
        if not isinstance(last, Scaling):
            last = self._add_scaling(Scaling(self.name("output"), self.form))
        last.output = self.output

    def _add_moves(self, name: str, transform: Geometry) -> None:
        for number, move in enumerate(transform._moves(self.form)):
            window = self.stages[-1] if self.stages else None
            if not (isinstance(window, Window) and window.accepts(move)):
                window = Window(self.name("window"), self.form)
                self.stages.append(window)
            window.add(f"{name}.{number}", move)

    def _add_normalize(self, name: str, transform: Normalize) -> None:
        if self.output.dtype == "uint8":
            raise OptionError(
                "Normalize gives fractions, which dtype=torch.uint8 cannot hold; "
                "drop one of the two."
            )
        mean = arguments.per_channel(transform, "mean", transform.mean, self.form.channels)
        std = arguments.per_channel(transform, "std", transform.std, self.form.channels)
        self._add_scaling(Scaling(name, self.form, mean, std))

    def _add_scaling(self, scaling: Scaling) -> Scaling:
        before = self.stages[-1] if self.stages else None
        if isinstance(before, Window) and 1 in before.flips:
            before.mirrors_later, scaling.mirrors_for = True, before
        self.stages.append(scaling)
        return scaling
