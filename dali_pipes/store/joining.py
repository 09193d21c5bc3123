"""What the images and fields of several data sources become when those are joined."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import msgspec
import numpy as np

from dali_pipes.errors import OptionError, listing, warn
from dali_pipes.fields import Field, kind_of
from dali_pipes.store.forms import EncodedFiles
from dali_pipes.store.manifest import Images
from dali_pipes.store.source import DataSource

#: For each column of one part: the functions that adapt its values to the whole.
Changes = dict[str, list[Callable[[np.ndarray], np.ndarray]]]


def joined_images(parts: Sequence[DataSource]) -> Images:
    """8-bit images that are stored in different ways are all read as files."""
    first = parts[0].images
    for part in parts:
        ours, theirs = first.form.contents, part.images.form.contents
        if ours != theirs:
            raise _misfit(parts[0], part, f"the first holds {ours}, and the second {theirs}")
    are_stored_alike = len({_layout(part) for part in parts}) == 1
    extremes = [size for part in parts for size in (part.images.smallest, part.images.largest)]
    heights, widths = zip(*extremes, strict=True)
    return Images(
        first.storage if are_stored_alike else EncodedFiles.name,
        first.axes if are_stored_alike else "HWC",
        "L" if all(part.images.mode == "L" for part in parts) else "RGB",
        (min(heights), min(widths)),
        (max(heights), max(widths)),
    )


def _layout(part: DataSource) -> Hashable:
    """What must be equal for two parts to be read in one way."""
    images = part.images
    if images.form.is_array:
        return images.axes, part.read_column("image", np.zeros(1, int)).shape
    return images.form


def joined_fields(
    parts: Sequence[DataSource],
) -> tuple[dict[str, Field], list[Changes], dict[str, str]]:
    """The shared fields, each part's changes, and why each other field is left out."""
    fields, refused = {}, {}
    changes: list[Changes] = [defaultdict(list) for _ in parts]
    for name in dict.fromkeys(name for part in parts for name in part.fields):
        states = [name in part.fields and part.fields[name].annotated for part in parts]
        if any(states) and not all(states):
            has, lacks = (parts[states.index(state)].title for state in (True, False))
            refused[name] = f"{name!r} is left out, since {has} has it but {lacks} does not."
        elif all(name in part.fields for part in parts):
            fields[name] = _joined(name, parts, changes)
    left_out = dict.fromkeys(refused)
    for name, field in fields.items():
        keys = (key for part in parts for key in part.fields[name].keys)
        left_out |= dict.fromkeys(f"{name}.{key}" for key in keys if key not in field.keys)
    if left_out:
        warn(f"concat leaves out {listing(left_out, 20)}, which not all of the stores have.")
    inherited = {name: why for part in parts for name, why in part.refused_targets.items()}
    return fields, changes, inherited | refused


def _joined(name: str, parts: Sequence[DataSource], changes: list[Changes]) -> Field:
    every = [part.fields[name] for part in parts]
    first = every[0]
    for part, field in zip(parts, every, strict=True):
        if _in_words(field) != _in_words(first):
            raise _misfit(
                parts[0],
                part,
                f"{name!r} is {_in_words(first)} in the first, and {_in_words(field)} in the "
                "second; with_columns can replace a column, or leave it out",
            )
    classes = _joined_classes(name, parts, changes)
    dtype = max((field.dtype for field in every), key=[None, "bool", "int64", "float32"].index)
    for field, part_changes in zip(every, changes, strict=True):
        if field.dtype != dtype:
            part_changes[kind_of(name, field).stem].append(partial(np.asarray, dtype=dtype))
    return msgspec.structs.replace(
        first,
        classes=classes,
        dtype=dtype,
        shape=(len(classes),) if first.shape == (len(first.classes),) else first.shape,
        keys={name: key for name, key in first.keys.items() if _all_have(every, name, key)},
        wide=any(field.wide for field in every),
    )


def _all_have(fields: Sequence[Field], name: str, key: Field) -> bool:
    """Whether all have this key of the objects. Not all stores know their keypoints' flips."""
    orders = ((), key.flip_order) if key.flip_order else None
    for field in fields:
        other = field.keys.get(name)
        if other is None or (orders and other.flip_order not in orders):
            return False
        if msgspec.structs.replace(other, flip_order=key.flip_order) != key:
            return False
    return True


def _joined_classes(
    name: str, parts: Sequence[DataSource], changes: list[Changes]
) -> tuple[str, ...]:
    """The first part's classes, and then each further one in the order of its appearance."""
    named = [part for part in parts if part.fields[name].classes]
    if not named:
        return ()
    first = named[0].fields[name].classes
    distinct = dict.fromkeys(
        class_name for part in named for class_name in part.fields[name].classes
    )
    classes = (*first, *list(distinct)[len(set(first)) :])
    labels = {class_name: label for label, class_name in reversed(list(enumerate(classes)))}
    for part, part_changes in zip(parts, changes, strict=True):
        kind = kind_of(name, part.fields[name])
        names = kind.field.classes
        if names == classes or not kind.field.annotated:
            continue
        if not names:
            if kind.is_class and part.read_column(kind.stem).max() < 0:
                continue
            cause = f"only the first names the classes of {name!r}; convert with classes= too"
            raise _misfit(named[0], part, cause)
        if names == classes[: len(names)]:
            renumbered = np.arange(len(names))
        elif len(set(names)) == len(names):
            renumbered = np.array([labels[class_name] for class_name in names])
        else:
            raise _misfit(named[0], part, f"the second gives two classes of {name!r} one name")
        try:
            for column, change in kind.renumbering(renumbered, len(classes)).items():
                part_changes[column].append(change)
        except OptionError as error:
            lists = f"({listing(first, 4)}) and ({listing(names, 4)})"
            raise _misfit(named[0], part, f"{name!r} has the classes {lists}: {error}") from None
    return classes


def _in_words(field: Field) -> str:
    """What must be the same in all parts, in words."""
    if field.kind == "array" and field.shape == (len(field.classes),):
        return "an array with a value for each class"
    words = field.kind
    if field.shape:
        words += f" of shape {field.shape}"
    if field.scale > 1:
        words += f" at {field.scale} times the image's size"
    return words


def _misfit(first: DataSource, second: DataSource, cause: str) -> OptionError:
    return OptionError(f"{first.title} and {second.title} cannot be joined: {cause}.")
