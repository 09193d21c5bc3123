"""How a sample's targets are put together, for a joint step or in a live dataset's item."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

from dali_pipes.errors import SourceError
from dali_pipes.fields import describe


class TargetLayout(NamedTuple):
    """The targets are one value, or a tuple or a dict of several."""

    shape: Literal["one", "tuple", "dict"]
    #: Each field's name, in order, with its key in a dict.
    keys: tuple[tuple[str, Hashable], ...]

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.keys]

    def pack(self, values: Mapping[str, Any]) -> Any:
        if self.shape == "dict":
            return {key: values[name] for name, key in self.keys}
        ordered = tuple(values[name] for name in self.names)
        return ordered[0] if self.shape == "one" else ordered

    def unpack(self, target: object) -> dict[str, Any]:
        """The value of each field. Nothing may be missing or left over."""
        if self.shape == "one":
            return {self.names[0]: target}
        if self.shape == "tuple":
            values = () if target is None else target
            if isinstance(values, tuple | list) and len(values) == len(self.keys):
                return dict(zip(self.names, values, strict=True))
            raise SourceError(f"it gave {describe(target)} in place of {len(self.keys)} targets")
        keys = [key for _, key in self.keys]
        if isinstance(target, Mapping) and target.keys() == set(keys):
            return {name: target[key] for name, key in self.keys}
        raise SourceError(f"it gave {describe(target)} in place of a dict with the keys {keys}")
