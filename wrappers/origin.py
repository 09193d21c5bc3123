"""What a loader was given: a store, or a torch dataset that is converted or else read live."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dali_pipes.converters.adapters import unwrap
from dali_pipes.converters.adapters.hugging_face import is_hugging_face
from dali_pipes.converters.adapters.pairs import has_known_files
from dali_pipes.converters.adapters.torchvision_sets import ADAPTERS, ancestor
from dali_pipes.converters.adapters.unwrap import UserDataset
from dali_pipes.converters.convert import convert
from dali_pipes.converters.writing.images import Settings
from dali_pipes.errors import OptionError, listing, one_of
from dali_pipes.fields import describe
from dali_pipes.store import CHANNELS, DataSource, Store, as_store
from dali_pipes.store.reader import StoreReader
from dali_pipes.wrappers.python_steps.images import Opener
from dali_pipes.wrappers.python_steps.live import LiveSource

#: The classes whose target is a label, so that their `transform` alone is the whole recipe.
_CLASSIFICATION = (
    "CIFAR10",
    "Caltech256",
    "DatasetFolder",
    "GTSRB",
    "ImageDataset",
    "MNIST",
    "SVHN",
)
#: As for `dp.convert` of a dataset object, EXIF is ignored.
_LIVE_SETTINGS = Settings(None, "auto", exif="ignore", alpha="white", in_memory=True)


class OwnTransforms(NamedTuple):
    """Those that a converted dataset has, which the loader runs in its place."""

    transform: Any = None
    target_transform: Any = None


@dataclass
class Origin:
    source: DataSource
    #: None for a live dataset.
    store: Store | None
    dataset: UserDataset | None = None
    transforms: OwnTransforms = field(default_factory=OwnTransforms)
    #: Whether the loader's recipe is the dataset's `transform`.
    follows_transform: bool = False

    @classmethod
    def of(cls, given: UserDataset, mode: str | None, follows_transform: bool) -> "Origin":
        if isinstance(given, Store | str | os.PathLike):
            store = as_store(given)
            return cls(store.source, store)
        if isinstance(given, Mapping) or not unwrap.is_map_style(given):
            raise OptionError(
                "A loader takes a store, its path, or a dataset with __getitem__ and __len__, not "
                f"{describe(given)}. An iterable dataset can be converted with dp.convert."
            )
        if _can_convert(given):
            with warnings.catch_warnings():  # the user has not asked for it
                warnings.filterwarnings("ignore", "Despite copy=False")
                store = convert(given, copy=not _has_image_files(given))
            return cls(store.source, store, given, own_transforms(given), follows_transform)
        channels = None if mode is None else CHANNELS[one_of("mode", mode, CHANNELS)]
        return cls(LiveSource.of(given, Opener(_LIVE_SETTINGS, channels)), None, given)

    def __str__(self) -> str:
        return self.source.title if self.store is None else repr(self.store)

    @property
    def readers(self) -> Sequence[StoreReader]:
        return () if self.store is None else self.store.readers

    def check_rows_match(self) -> None:
        """For a loader that is given numbers of the dataset's items."""
        if self.store is not None and self.dataset is not None and self.store.skipped:
            raise OptionError(
                f"Conversion skipped {len(self.store.skipped):,} of the dataset's files, such as "
                f"{self.store.skipped[0].filename}, so a sampler or indices would name other "
                "samples. Remove those files, or make both loader and sampler from dp.convert."
            )

    def check_not_updated_since(self, state: object) -> None:
        """Refuse a checkpoint of other samples, where an update may be the cause."""
        if not isinstance(state, Mapping) or state.get("store") in (None, self.source.identity):
            return
        if updated := [reader.title for reader in self.readers if reader.manifest.updates]:
            raise OptionError(
                f"The state is for other samples: it is from before {listing(updated)} was "
                "updated, or from another store. To go on with the new data, leave out "
                "load_state_dict, and call set_epoch with the next epoch. The state stands in "
                f"epoch {state.get('epoch')}."
            )

    def has_new_transform(self) -> bool:
        """Whether the user has given the dataset another `transform`, which is then noted."""
        if not self.follows_transform:
            return False
        before, self.transforms = self.transforms, own_transforms(self.dataset)
        return self.transforms.transform is not before.transform


def own_transforms(dataset: UserDataset) -> OwnTransforms:
    """For a dataset that has been converted, whose inner datasets therefore agree."""
    while not hasattr(dataset, "transform"):
        if hasattr(dataset, "datasets"):
            dataset = dataset.datasets[0]
        elif hasattr(dataset, "indices"):
            dataset = dataset.dataset
        else:
            return OwnTransforms()
    return OwnTransforms(dataset.transform, getattr(dataset, "target_transform", None))


def _has_image_files(dataset: UserDataset) -> bool:
    return any(ancestor(part, ADAPTERS) for part, _ in unwrap.inner_datasets(dataset))


def _can_convert(dataset: UserDataset) -> bool:
    """Whether a store and a recipe give the very items that the dataset would."""
    if is_hugging_face(dataset):
        has_images = any(type(kind).__name__ == "Image" for kind in dataset.features.values())
        return has_images and dataset.format["type"] is None
    inner = list({id(part): part for part, _ in unwrap.inner_datasets(dataset)}.values())
    if not inner or not all(map(has_known_files, inner)):
        return False
    first = own_transforms(inner[0])
    for part in inner:
        transforms = own_transforms(part)
        if any(ours is not theirs for ours, theirs in zip(transforms, first, strict=True)):
            return False
        has_transforms = any(transforms) or getattr(part, "transforms", None) is not None
        if has_transforms and not any(unwrap.is_a(part, name) for name in _CLASSIFICATION):
            return False
    return True
