"""A torch dataset as a data source. Its items are fetched anew at each access."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dali_pipes.converters.adapters.items import image_key, split_item
from dali_pipes.converters.adapters.targets import PlainTargets, has_content
from dali_pipes.converters.adapters.unwrap import UserDataset
from dali_pipes.errors import DaliPipesError, OptionError, SourceError
from dali_pipes.fields import KINDS, Field, Size
from dali_pipes.ir import ImageSpec
from dali_pipes.store.manifest import Images
from dali_pipes.wrappers.python_steps.images import Handed, Opener
from dali_pipes.wrappers.python_steps.jobs import Failure, failure_of, seed_generators
from dali_pipes.wrappers.python_steps.layout import TargetLayout
from dali_pipes.wrappers.python_steps.pool import error_of
from dali_pipes.wrappers.python_steps.workers import WorkerError, Workers

#: How many items are looked at for one whose target is not empty.
_LOOK_AHEAD = 32


class ItemForm(NamedTuple):
    """What a dataset's items are like."""

    image: ImageSpec
    layout: TargetLayout
    fields: dict[str, Field]
    #: For dicts: all their keys, in order, each with its field's name or else "image".
    keys: dict[Any, str] | None = None


class LiveSource:
    """Implements `DataSource` as far as a loader needs it. It holds no pixels and no columns."""

    is_live = True

    def __init__(
        self,
        title: str,
        length: int,
        fetch: Callable[[Any], object],
        opener: Opener,
        form: ItemForm,
    ) -> None:
        self.title, self._length, self.fetch, self.opener = title, length, fetch, opener
        self.form, self.layout = form, form.layout
        self.fields = {"image": Field("image"), **form.fields}
        self.default_target = list(form.fields)
        self.refused_targets: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self.columns: dict[str, bool] = {}
        self.images = Images("encoded", "HWC", "RGB", (1, 1), form.image.smallest)
        self.identity = hashlib.sha256(f"{title} of {length}".encode()).hexdigest()[:16]

    @classmethod
    def of(cls, dataset: UserDataset, opener: Opener) -> "LiveSource":
        """It looks at an item in a worker, which leaves the dataset and the generators alone."""
        title, length = type(dataset).__name__, len(dataset)
        if not length:
            raise OptionError(f"The {title} has no items.")
        worker: Workers[None, ItemForm | Failure] = Workers(
            1, partial(_look, dataset, opener), None
        )
        try:
            form = worker.submit(None).result()
        except WorkerError as death:
            raise DaliPipesError(f"A worker process {death}. It was fetching {title}#0.") from None
        finally:
            worker.close()
        if isinstance(form, Failure):
            raise error_of(form, f"{title}.__getitem__", f"{title}#{form.sample}")
        return cls(title, length, dataset.__getitem__, opener, form)

    def __len__(self) -> int:
        return self._length

    def keys_of_objects(self, target: object, output: object) -> str | None:
        """The `target_keys` that keep all of the dataset's own, if its objects are asked for."""
        wanted = list(output.values()) if isinstance(output, Mapping) else target
        if wanted is None:
            wanted = self.default_target
        names = wanted if isinstance(wanted, list | tuple) else [wanted]
        has_objects = any(
            field.kind == "objects" and name in names for name, field in self.fields.items()
        )
        return "all" if has_objects else None

    def filename(self, row: int, absolute: bool = False) -> str:
        return f"{self.title}#{row}"

    def mixture(self) -> None:
        return None

    def check_unchanged(self, every_file: bool = False) -> None:
        """It has no files to check."""

    def read_sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        """A batch starts with these, until its items have been fetched."""
        return np.ones((len(self) if rows is None else len(rows), 2), np.int64)

    def read_files(self, stem: str, rows: np.ndarray) -> list[np.ndarray]:
        return []

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if name != "filename":
            self._refuse()
        names = [self.filename(row).encode() for row in rows]
        return np.frombuffer(b"".join(names), np.uint8), np.array([len(one) for one in names])

    def _refuse(self, *arguments: object) -> NoReturn:
        raise OptionError(
            f"The {self.title} is read live, so its labels and sizes are not known ahead. Give "
            "MixUp and CutMix their num_classes, and for anything else convert it with dp.convert."
        )

    read_column = read_row = read_bytes = read_lengths = _refuse
    read_original_sizes = fetch_ahead = _refuse


def _look(dataset: UserDataset, opener: Opener, task: None) -> ItemForm | Failure:
    row = 0
    try:
        for row in range(min(len(dataset), _LOOK_AHEAD)):
            seed_generators(row)
            item = dataset[row]
            image, target = split_item(item)
            if target is None or has_content(target):
                break
        example = opener.handed(image, is_last=True)
        return _form_of(item, example, _classes_of(dataset))
    except Exception as error:
        return failure_of(error, row, 0)


def _classes_of(dataset: UserDataset) -> tuple[str, ...]:
    classes = getattr(dataset, "classes", None)
    if classes is None and hasattr(dataset, "indices"):  # a `Subset`
        return _classes_of(getattr(dataset, "dataset", None))
    return tuple(map(str, classes)) if isinstance(classes, list | tuple) else ()


def _form_of(item: Any, image: Handed, classes: tuple[str, ...]) -> ItemForm:
    _, target = split_item(item)
    fields: dict[str, Field] = {}
    if isinstance(item, Mapping):
        keys = {key: str(key) for key in item} | {image_key(item): "image"}
        for key, value in (target or {}).items():
            fields[keys[key]] = _field_of(value, keys[key], image.size, classes, fields)
        layout = TargetLayout("dict", tuple((keys[key], key) for key in target or ()))
        return ItemForm(image_spec(image), layout, fields, keys)

    values: Sequence[object] = item[1:] if isinstance(item, tuple | list) else ()
    for index, value in enumerate(values, 1):
        field = _field_of(value, "", image.size, classes, fields)
        name = KINDS[field.kind].default_name or "target"
        fields[f"{name}{index}" if name in fields else name] = field
    names = tuple((name, name) for name in fields)
    layout = TargetLayout("one" if len(values) == 1 else "tuple", names)
    return ItemForm(image_spec(image), layout, fields)


def image_spec(image: Handed) -> ImageSpec:
    """The first guess of what all images are like."""
    channels = image.channels
    if image.is_finished:
        channels = 1 if getattr(image.data, "shape", ())[:-2] in ((), (1,)) else 3
    return ImageSpec(
        channels,
        image.size,
        image.size or (1, 1),
        is_float=image.is_float,
        held_as=image.held_as,
        stacks_if_equal=True,
        is_encoded=image.is_encoded,
        is_finished=image.is_finished,
    )


def _field_of(
    value: object,
    name: str,
    size: Size | None,
    classes: tuple[str, ...],
    found: Mapping[str, Field],
) -> Field:
    """The field that a conversion would make of a value. It matters to geometry and to mixing."""
    if isinstance(value, str) or value is None:
        return Field("text")
    is_nested = isinstance(value, tuple | Mapping)
    try:
        with warnings.catch_warnings(record=True):  # which advise on converting
            example = {name: value} if name and not is_nested else value
            kinds = PlainTargets.like(example, classes, "", {}, lambda: size).items
    except (SourceError, TypeError):
        return Field("text")
    if not kinds:  # a plain column, such as an id
        return Field("array", dtype="int64")

    kind, key = kinds[0]
    spatial = [kind for kind, _ in kinds if kind.is_spatial]
    if not is_nested:
        return kind.field
    has_objects = any(field.kind == "objects" for field in found.values())
    if key is None and spatial == [kind] and not has_objects:
        return kind.field
    # Geometry cannot reach into a nested value, and refuses a live dataset's dense ones.
    return Field("dense") if spatial else Field("text")
