"""One spelling of split names for all datasets."""

from collections.abc import Collection

from dali_pipes.errors import SourceError, listing

_SYNONYMS = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}


class NoSplitError(SourceError):
    """The source lacks the split that was asked for."""


def canonical(split: str) -> str:
    name = split.strip().lower()
    return _SYNONYMS.get(name, name)


def is_split(name: str) -> bool:
    return canonical(name) in ("train", "val", "test")


def match(split: str, available: Collection[str]) -> str | None:
    """The available name that `split` means."""
    if split in available:
        return split
    wanted = canonical(split)
    meanings = ["val", "test"] if wanted == "val" else [wanted]  # test stands in for a missing val
    for meaning in meanings:
        for name in sorted(available):
            if canonical(name) == meaning:
                return name
    return None


def choose(split: str | None, available: Collection[str], where: object) -> str:
    split = split or "train"
    name = match(split, available)
    if name is None:
        rest = f"it has {listing(sorted(available))}" if available else "it has none"
        raise NoSplitError(f"{where} has no split {split!r}; {rest}.")
    return name
