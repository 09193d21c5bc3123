"""The base of all transforms."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from dali_pipes.ir import ImageSpec
from dali_pipes.ir.ops import Op


class Transform:
    """A frozen description of what to do to each sample."""

    def to_ops(self, spec: ImageSpec) -> Sequence[Op]:
        """The operations that do it to such images. Raises `OptionError` if it cannot be done."""
        raise NotImplementedError

    def _set(self, **values: object) -> None:
        """Store checked arguments on a frozen dataclass."""
        vars(self).update(values)


#: Transforms as a user gives them: ours or torchvision's, alone, in lists or in a `Compose`.
Transforms: TypeAlias = Any
