"""A Lightning data module. Plain loaders work under a `Trainer` too."""

import os
from typing import Any

from dali_pipes.errors import DaliPipesError, OptionError
from dali_pipes.store import Store, as_store
from dali_pipes.wrappers.loader import Loader
from dali_pipes.wrappers.splits import options_for

try:
    from lightning.pytorch import LightningDataModule
except ModuleNotFoundError as error:
    raise DaliPipesError("DataModule needs Lightning: install the extra 'lightning'.") from error

AnyStore = Store | str | os.PathLike[str]


class DataModule(LightningDataModule):
    """Loaders for the given stores, on the trainer's device, closed when it is done.

    Args:
        train: The training store, a view of one, or its path.
        val: The validation store.
        test: The store for testing and prediction.
        train_transforms: For training, in place of `transforms`.
        eval_transforms: For the others, in place of `transforms`.
        **options: Those of `Loader`. `shuffle`, `drop_last`, `sampler`, `batch_sampler`,
            `indices` and `repeats` apply to training only.

    Examples:
        >>> trainer.fit(model, dp.DataModule("stores/train", "stores/val", batch_size=256))
    """

    def __init__(
        self,
        train: AnyStore | None = None,
        val: AnyStore | None = None,
        test: AnyStore | None = None,
        *,
        train_transforms: object = None,
        eval_transforms: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if train is not None and val is not None and options.get("indices") is not None:
            is_one_store = as_store(train).source.identity == as_store(val).source.identity
            if is_one_store:
                raise OptionError(
                    "indices apply to training only, so validation would also see the training "
                    "samples; pass the two views of store.split(...) or of store.select(...)."
                )
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self._stores = {"train": train, "val": val, "test": test}
        self._train_transforms, self._eval_transforms = train_transforms, eval_transforms
        self._options = options
        self._loaders: dict[str, Loader] = {}

    def train_dataloader(self) -> Loader:
        return self._loader("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        return [] if self._stores["val"] is None else self._loader("val")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("test")

    def teardown(self, stage: str) -> None:
        while self._loaders:
            self._loaders.popitem()[1].close()

    def _loader(self, split: str) -> Loader:
        if (store := self._stores[split]) is None:
            raise OptionError(f"This DataModule was given no {split}= store.")
        if split not in self._loaders:
            train = split == "train"
            transforms = self._train_transforms if train else self._eval_transforms
            options = options_for(train, self._options, transforms)
            if self.trainer is not None:
                options.setdefault("device", self.trainer.strategy.root_device)
            self._loaders[split] = Loader(store, **options)
        return self._loaders[split]
