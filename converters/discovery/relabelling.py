"""For formats that number their own classes: giving other labels, and comparing class lists."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from dali_pipes.converters.discovery.classes import (
    ClassMap,
    is_background,
    names_by_label,
    normalized,
    numbered_classes,
    read_class_map,
)
from dali_pipes.errors import SourceError, listing, warn


@dataclass(frozen=True)
class Relabelling:
    """The user's `class_map` and `background`, for a file that has these `names` by number."""

    names: Mapping[int, str]
    class_map: Mapping[str, int] | None = None
    background: bool = False

    @classmethod
    def of(
        cls, names: Mapping[int, str], class_map: ClassMap | None, background: bool, where: object
    ) -> "Relabelling":
        labels = None if class_map is None else read_class_map(class_map)
        if names and labels and not labels.keys() & set(map(normalized, names.values())):
            raise SourceError(
                f"class_map names none of the classes of {where}: it has {listing(labels, 3)}, and "
                f"they are {listing(names.values(), 3)}."
            )
        return cls(names, labels, bool(background))

    def label(self, number: int) -> int | None:
        """None for a class that `class_map` leaves out."""
        label = number if self.class_map is None else self.class_map.get(self._name(number))
        return label if label is None or label < 0 else label + self._shift

    def left_out(self, number: int) -> str:
        """The remark on an object that has no label."""
        return f"objects of the class {self._name(number)!r}, which class_map omits"

    def classes(self, where: object) -> tuple[str, ...]:
        names = self.names if self.class_map is None else names_by_label(self.class_map)
        shifted = {label + self._shift: name for label, name in names.items() if label >= 0}
        if self.background and shifted:
            shifted.setdefault(0, "__background__")
        return numbered_classes(shifted, where)

    def _name(self, number: int) -> str:
        return normalized(self.names.get(number, str(number)))

    @cached_property
    def _shift(self) -> int:
        """1 where the label 0 is wanted for the background, and a class has it."""
        if self.class_map is None:
            is_taken = 0 in self.names or not self.names
        else:
            is_taken = any(
                label == 0 and not is_background(name) for name, label in self.class_map.items()
            )
        return int(self.background and is_taken)


def warn_of_other_numbers(
    names: Mapping[int, str], where: object, other: Mapping[int, str], other_where: object
) -> None:
    """One class must have one number in two lists, such as two splits', and one number one name."""
    numbers: dict[str, set[int]] = {}
    for number, name in other.items():
        numbers.setdefault(normalized(name), set()).add(number)
    for number, name in names.items():
        theirs = numbers.get(normalized(name), {number})
        if number not in theirs:
            found = f"gives the class {name!r} the number {number}, but {other_where} {min(theirs)}"
        elif normalized(other.get(number, name)) != normalized(name):
            found = f"calls the class {number} {name!r}, but {other_where} {other[number]!r}"
        else:
            continue
        return warn(
            f"{where} {found}. If both are meant, pass the same class_map= for all splits, so that "
            "a class has one label."
        )
