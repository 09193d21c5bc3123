"""`loaders`: from a dataset's name to its loaders in one call."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import ArrayLike

from dali_pipes.aliases import StrPath
from dali_pipes.converters.convert import convert
from dali_pipes.converters.discovery.splits import NoSplitError, canonical
from dali_pipes.errors import OptionError
from dali_pipes.sampling.order import balanced
from dali_pipes.store import CHANNELS, Store, kind_in
from dali_pipes.wrappers.loader import Loader
from dali_pipes.wrappers.splits import options_for

_TRAINING_SPLITS = ("train", "trainval", "train_extra", "train_noval", "extra")


def loaders(
    name: str,
    root: StrPath | None = None,
    splits: str | Sequence[str] = ("train", "val"),
    *,
    val_fraction: float | None = None,
    stratify: ArrayLike | None = "auto",
    groups: ArrayLike | None = None,
    sample_to_balance: bool = False,
    train_transforms: object = None,
    eval_transforms: object = None,
    out: StrPath | None = None,
    **options: Any,
) -> dict[str, Loader]:
    """Convert each split if needed, and give its loader under the split's name.

    Args:
        name: A catalog name.
        root: The folder with the dataset's files.
        splits: Training splits get `train=True`, and the others `train=False`.
        val_fraction: Hold this share of the training samples out as the split `val`. The source
            then needs no splits. The same samples are held out whatever the loaders' `seed`.
            With `update=True` the split is `stable`.
        stratify: As for `Store.split`. By default the main target, if that is a label.
        groups: As for `Store.split`.
        sample_to_balance: Train on `balanced(store.labels)` only.
        train_transforms: For training splits, in place of `transforms`.
        eval_transforms: For the other splits, in place of `transforms`.
        out: A folder that gets one store for each split.
        **options: Those of `convert` and `Loader`. `shuffle`, `drop_last`, `sampler`,
            `batch_sampler`, `indices` and `repeats` apply to training splits only.

    Examples:
        >>> both = dp.loaders("cifar10", "data", download=True, batch_size=128)
        >>> images, labels = next(iter(both["train"]))
    """
    known = inspect.signature(Loader).parameters
    loading = {key: options.pop(key) for key in list(options) if key in known}
    if loading.get("mode") not in (None, *CHANNELS):  # Cityscapes and SBD have a `mode` too
        options["mode"] = loading.pop("mode")
    if sample_to_balance and loading.get("indices") is not None:
        raise OptionError("sample_to_balance and indices both choose the samples; drop one.")
    if "split" in options:
        raise OptionError("loaders takes splits=, a tuple of names, in place of split=.")
    if val_fraction is None and (groups is not None or not _is_auto(stratify)):
        raise OptionError("stratify and groups say how val_fraction splits; give that too.")

    def converted(split: str | None) -> Store:
        if out is None:
            return convert(name, root, split=split, **options)
        folder = f"{os.fspath(out).rstrip('/')}/{canonical(split or 'train')}"
        return convert(name, root, folder, split=split, **options)

    stores: dict[str, Store] = {}
    if val_fraction is not None:
        grows = bool(options.get("update"))
        held_out = _held_out(converted, val_fraction, stratify, groups, grows)
        stores["train"], stores["val"] = held_out
    made = {}
    split_names = [splits] if isinstance(splits, str) else splits
    for split in split_names:
        store = stores.get(canonical(split)) or converted(split)
        train = canonical(split) in _TRAINING_SPLITS
        arguments = options_for(train, loading, train_transforms if train else eval_transforms)
        if train and sample_to_balance:
            arguments["indices"] = balanced(store.labels)
        made[split] = Loader(store, **arguments)
    return made


def _is_auto(stratify: object) -> bool:
    return isinstance(stratify, str) and stratify == "auto"


def _held_out(
    converted: Callable[[str | None], Store],
    fraction: float,
    stratify: ArrayLike | None,
    groups: ArrayLike | None,
    stable: bool,
) -> tuple[Store, Store]:
    """The training split in two, or else all of a source that has no splits."""
    try:
        whole = converted("train")
    except NoSplitError:
        whole = converted(None)
    if _is_auto(stratify):
        main = kind_in(whole.source, whole.source.default_target[0])
        stratify = main.name if main.is_class and not stable else None
    return whole.split(fraction, stratify, groups, stable=stable)
