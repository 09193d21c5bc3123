"""The interface through which loaders read a dataset."""

from pathlib import Path
from typing import Protocol

import numpy as np

from dali_pipes.fields import ColumnReader, Field
from dali_pipes.store.manifest import Images


class DataSource(ColumnReader, Protocol):
    """Samples by row number. `Store` implements it. Columns are named as in the store format."""

    #: Names the source in messages.
    path: Path
    #: How the pixels are stored.
    images: Images
    #: The fields that a loader gives by default.
    default_target: list[str]
    #: For targets that users may expect but that are not there: why.
    refused_targets: dict[str, str]

    def __len__(self) -> int: ...
    def __hash__(self) -> int: ...

    @property
    def fields(self) -> dict[str, Field]: ...

    @property
    def identity(self) -> str:
        """A digest of the contents, by which a checkpoint knows its data."""

    def filename(self, i: int) -> str:
        """The file that row `i` came from."""

    def read_sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The upright (height, width) of these rows, or of all."""

    def read_files(self, field: str, rows: np.ndarray) -> list[np.ndarray]:
        """The bytes of each row's image or mask."""
