"""Making the loaders of several splits from one set of options."""

from dali_pipes.aliases import Keywords

#: `Loader` options that would make an evaluation miss, repeat or reorder samples.
_TRAINING_ONLY = ("shuffle", "drop_last", "sampler", "batch_sampler", "indices", "repeats")


def options_for(train: bool, options: Keywords, transforms: object) -> Keywords:
    """The `Loader` options of one split. `transforms`, unless None, replaces the common ones."""
    chosen = {key: value for key, value in options.items() if train or key not in _TRAINING_ONLY}
    if chosen.get("batch_sampler") is not None:  # `batch_size` is then for evaluation
        chosen.pop("batch_size", None)
    if transforms is not None:
        chosen["transforms"] = transforms
    return {"train": train, **chosen}
