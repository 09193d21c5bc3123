"""The base of all transforms."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from dali_pipes.ir import ImageSpec
from dali_pipes.ir.ops import Op


class Transform:
    """A frozen description of what to do to each sample."""

    #: For the twin of a torchvision transform: that transform, as a Python step to fall back on.
    as_python: "Transform | None" = None

    def to_ops(self, spec: ImageSpec) -> Sequence[Op]:
        """The operations that do it to such images. Raises `OptionError` if it cannot be done."""
        raise NotImplementedError

    def standing_for(self, step: "Transform") -> "Transform":
        """This transform, once it has noted `step` as its `as_python`."""
        self._set(as_python=step)
        return self

    def _set(self, **values: object) -> None:
        """Store checked arguments on a frozen dataclass."""
        vars(self).update(values)


#: Transforms as a user gives them: ours or torchvision's, alone, in lists or in a `Compose`.
Transforms: TypeAlias = Any
