"""Deciding which label each class name gets."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from dali_pipes.aliases import JsonObject, StrPath
from dali_pipes.converters.formats import delimited, pickles, text
from dali_pipes.errors import OptionError, SourceError, listing, one_of, warn

#: Labels by class name, the names in label order, or a file that holds either.
ClassMap: TypeAlias = Mapping[str, int] | Iterable[str] | StrPath
#: Labels past this are far more likely ids or typing errors, and each costs a class name.
MAX_LABEL = 10_000_000
#: From here up, labels get names only if a tenth of them are in use.
_SPARSE = 100_000


def natural_key(name: str) -> list[str | int]:
    parts = re.split(r"(\d+)", name.lower())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def normalized(name: str) -> str:
    """A name in one Unicode form. macOS writes an accent as two characters, editors as one."""
    return unicodedata.normalize("NFC", name)


@dataclass(frozen=True)
class Labelling:
    """The user's `class_map`, `class_order` and `unlabelled`."""

    class_map: dict[str, int] | None
    class_order: str | None
    unlabelled: bool = False

    @classmethod
    def of(
        cls, class_map: ClassMap | None, class_order: str | None, unlabelled: bool = False
    ) -> "Labelling":
        if class_order is not None:
            one_of("class_order", class_order, ("sorted", "natural"))
        labels = None if class_map is None else read_class_map(class_map)
        return cls(labels, class_order, bool(unlabelled))

    @property
    def reuse_key(self) -> JsonObject:
        key = {"class_map": self.class_map, "class_order": self.class_order or "sorted"}
        return {**key, "unlabelled": True} if self.unlabelled else key

    def labels(self, found: Collection[str], training: Collection[str] = ()) -> dict[str, int]:
        """Labels by name. A class has the same label in every split as in the `training` one."""
        if self.class_map is not None:
            return self.class_map
        names = self._ordered(training or found)
        names += self._ordered(set(found) - set(names))
        return {name: label for label, name in enumerate(names)}

    def check(self, found: Collection[str], training: Collection[str] = ()) -> None:
        """Warn of anything in `labels` that may surprise."""
        if self.class_map is not None:
            omitted = sorted(set(found) - set(self.class_map))
            if found and len(omitted) == len(found):
                raise SourceError(
                    "class_map names none of the class folders: it has "
                    f"{listing(self.class_map, 3)}, and they are {listing(omitted, 3)}."
                )
            if omitted:
                warn(f"class_map omits the folders {listing(omitted)}; their images are left out.")
            return
        by_text = sorted(training or found)
        by_number = sorted(by_text, key=natural_key)
        if by_text != by_number and self.class_order is None:
            warn(
                f"Classes are in torchvision's order ({listing(by_text, 4)}), which differs from "
                f"timm's natural order ({listing(by_number, 4)}). Pass class_order='sorted' or "
                "'natural' to choose."
            )
        if extra := self._ordered(set(found) - set(by_text)):
            warn(
                f"The training split lacks the classes {listing(extra)}; they get the last labels."
            )

    def _ordered(self, names: Collection[str]) -> list[str]:
        return sorted(sorted(names), key=natural_key if self.class_order == "natural" else None)


def names_by_label(labels: Mapping[str, int]) -> dict[int, str]:
    """Merged classes take their first name."""
    return {label: name for name, label in reversed(list(labels.items()))}


def warn_of_twins(names: Iterable[str], where: object) -> None:
    """For names that people have typed, and that differ only in letter case or punctuation."""
    spellings: dict[str, str] = {}
    for name in sorted(names):
        letters = delimited.title(unicodedata.normalize("NFKC", name))
        if (twin := spellings.setdefault(letters or name, name)) != name:
            warn(f"{where} has both {twin!r} and {name!r}, which count as two classes.")
            return


def is_background(name: str) -> bool:
    return name.strip("_").lower() == "background"


def with_background(names: Iterable[str], where: object) -> dict[str, int]:
    """Labels for objects. Detection models keep 0 for the background."""
    classes = dict.fromkeys(name for name in names if not is_background(name))
    warn_of_twins(classes, where)
    return {name: label for label, name in enumerate(["__background__", *classes])}


def class_names(names: Mapping[int, str]) -> tuple[str, ...]:
    """A name for every label up to the largest. Unused labels take their number."""
    return tuple(names.get(label, str(label)) for label in range(max(names, default=-1) + 1))


def numbered_classes(names: Mapping[int, str], where: object) -> tuple[str, ...]:
    """As `class_names`, for labels that a source gives as numbers. Those may be ids."""
    largest = max(names, default=0)
    if largest <= min(max(_SPARSE, 10 * len(names)), MAX_LABEL):
        return class_names(names)
    warn(
        f"{where} has the label {largest:,} among only {len(names):,} different ones. The labels "
        "are kept as they are, but the store lists no classes."
    )
    return ()


def read_class_map(class_map: object) -> dict[str, int]:
    """A dict, a list, or a `.txt`, `.json` or `.pkl` file of either, as labels by name."""
    where = "class_map"
    if isinstance(class_map, str | os.PathLike):
        path = Path(class_map).expanduser()
        where, class_map = str(path), _read_file(path)
    if isinstance(class_map, Mapping):
        pairs = list(class_map.items())
    elif isinstance(class_map, Iterable) and not isinstance(class_map, str | bytes | set):
        pairs = [(name, label) for label, name in enumerate(class_map)]
    else:
        raise OptionError(f"{where} holds a {type(class_map).__name__}, not a dict or a list.")
    labels: dict[str, int] = {}
    for name, label in pairs:
        if not re.fullmatch(r"-1|\d{1,8}(\.0)?", str(label)) or float(label) > MAX_LABEL:
            raise OptionError(
                f"{where} gives {name!r} the label {label!r}; it must map class names to whole "
                f"numbers from 0 to {MAX_LABEL:,}."
            )
        if normalized(str(name)) in labels:
            raise OptionError(f"{where} lists the class {name!r} twice.")
        labels[normalized(str(name))] = int(float(label))
    if not labels:
        raise OptionError(f"{where} lists no class.")
    return labels


def _read_file(path: Path) -> object:
    if not path.is_file():
        raise SourceError(f"The class_map file {path} does not exist.")
    data = text.read(path)
    if path.suffix.lower() == ".json":
        return text.parse_json(data, path)
    if path.suffix.lower() in (".pkl", ".pickle"):
        return pickles.parse(data, path)
    return [line for _, line in text.lines(data, path)]


def check_labels(labels: np.ndarray, first: int, count: int, name: object) -> None:
    """Refuse a file whose labels are not all among the dataset's `count` classes."""
    wrong = np.flatnonzero(~np.isin(labels, np.arange(first, first + count)))
    if wrong.size:
        raise SourceError(
            f"{name} has the label {labels[wrong[0]]} at position {wrong[0]:,}, outside "
            f"{first}..{first + count - 1}; check that the file belongs to this dataset."
        )
