"""Making the loaders of several splits from one set of options."""

from collections.abc import Mapping
from typing import Any

#: `Loader` options that would make an evaluation miss, repeat or reorder samples.
_TRAINING_ONLY = ("shuffle", "drop_last", "sampler", "batch_sampler", "indices", "repeats")


def options_for(train: bool, options: Mapping[str, Any], transforms: Any) -> dict[str, Any]:
    """The `Loader` options of one split. `transforms`, unless None, replaces the common ones."""
    own = {key: value for key, value in options.items() if train or key not in _TRAINING_ONLY}
    if own.get("batch_sampler") is not None:  # `batch_size` is then for evaluation
        own.pop("batch_size", None)
    return {"train": train, **own, **({} if transforms is None else {"transforms": transforms})}
