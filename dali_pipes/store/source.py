"""The interface through which loaders read a dataset."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dali_pipes.errors import OptionError, listing
from dali_pipes.fields import ColumnReader, Field, Kind, kind_of
from dali_pipes.fields.built_in import BUILT_IN, OF_VIDEOS
from dali_pipes.fields.derived import derived_kind
from dali_pipes.store.manifest import Images


class Mixture(NamedTuple):
    """Each row's part, and each part's share of a training epoch."""

    parts: np.ndarray
    weights: np.ndarray


class DataSource(ColumnReader, Protocol):
    """Samples by row number.

    Columns are named as in the store format, except that every source has `image.place`.
    """

    #: Names the source in messages.
    title: str
    fields: dict[str, Field]
    #: The fields that a loader gives by default.
    default_target: list[str]
    #: For targets that users may expect but that are not there: why.
    refused_targets: dict[str, str]
    #: Further names for fields, such as the title that a table gave its labels.
    aliases: dict[str, str]

    def __len__(self) -> int: ...
    def __hash__(self) -> int: ...

    @property
    def images(self) -> Images:
        """How the pixels are stored."""

    @property
    def identity(self) -> str:
        """A digest of the samples, by which a checkpoint knows its data."""

    @property
    def columns(self) -> dict[str, bool]:
        """The name of each column, and whether it is ragged."""

    def mixture(self) -> Mixture | None:
        """How training weights the rows, if it does."""

    def check_unchanged(self, every_file: bool = False) -> None:
        """Raise if a file was cut or overwritten since it was opened. It looks at a few in turn."""

    def filename(self, row: int, absolute: bool = False) -> str:
        """The file that a row came from."""

    def read_lengths(self, name: str) -> np.ndarray:
        """The length of every row of a ragged column."""

    def fetch_ahead(self, places: np.ndarray) -> object:
        """Start to read places that are streamed or in place. They are kept while the result is."""


def kind_in(source: DataSource, name: object, keys: Sequence[str] = ()) -> Kind:
    """The target of this name: a stored field, or else a built-in one."""
    stored = [field_name for field_name in source.fields if field_name != source.images.field]
    built_in = BUILT_IN | OF_VIDEOS if source.images.is_video else BUILT_IN
    if isinstance(name, str):
        name = name if name in stored or name in built_in else source.aliases.get(name, name)
        if name in stored:
            return kind_of(name, source.fields[name], keys)
        if name in built_in:
            return built_in[name]
        if kind := derived_kind(name, source.fields):
            return kind
    raise OptionError(
        source.refused_targets.get(str(name))
        or f"{source.title} has no target {name!r}; it has "
        f"{listing(dict.fromkeys([*stored, *built_in]), 100)}."
    )
