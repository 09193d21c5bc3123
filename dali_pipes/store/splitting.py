"""Sharing rows out among the parts of a split, or among folds.

The units, which are rows or whole groups, are shuffled and then sorted by their stratum. Dealing
them out along that line, like cards, gives each part its share of each stratum to within one unit.
A stable split instead draws a lot for each unit, from its name alone.
"""

import hashlib
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.errors import OptionError, whole_number


class Units(NamedTuple):
    #: The units' numbers, in the order of dealing.
    line: np.ndarray
    #: Each row's unit, where rows are grouped.
    of_rows: np.ndarray | None
    #: Where the dealing starts, from 0 up to 1.
    start: float

    @property
    def counted(self) -> str:
        return f"{len(self.line):,} {'samples' if self.of_rows is None else 'groups'}"

    def for_rows(self, values: np.ndarray) -> np.ndarray:
        """From a value for each unit to one for each row."""
        return values if self.of_rows is None else values[self.of_rows]


def units(length: int, stratify: ArrayLike | None, groups: ArrayLike | None, *, seed: int) -> Units:
    # NumPy keeps this generator's streams fixed across versions, so a split outlives upgrades.
    random = np.random.RandomState(whole_number("seed", seed, 0) % 2**32)
    strata = (
        np.zeros(length, np.uint8) if stratify is None else _codes("stratify", stratify, length)
    )
    if groups is None:
        return Units(_shuffled_by(strata, random), None, random.random_sample())
    of_rows = np.unique(_codes("groups", groups, length), return_inverse=True)[1]
    sizes = np.bincount(of_rows)
    # A group counts for its rarest stratum, which is the one that most needs sharing out.
    rarity = np.bincount(strata).argsort(kind="stable").argsort()
    rarest = np.full(len(sizes), len(rarity))
    np.minimum.at(rarest, of_rows, rarity[strata])
    # Groups of about one size stand together, so that each part gets its share of large ones.
    line = np.lexsort((random.permutation(len(sizes)), np.rint(np.log2(sizes)), rarest))
    return Units(line, of_rows, random.random_sample())


def part(units: Units, fraction: float) -> np.ndarray:
    """Whether each row is in the part."""
    total = len(units.line)
    _check_fraction(fraction)
    if total < 2:
        raise OptionError(f"{units.counted} cannot be split in two.")
    count = min(max(round(total * fraction), 1), total - 1)
    chosen = np.zeros(total, bool)
    chosen[units.line[(np.arange(count) * total + int(units.start * total)) // count]] = True
    return units.for_rows(chosen)


def folds(units: Units, count: int) -> np.ndarray:
    """Each row's fold."""
    if whole_number("The number of folds", count, 2) > len(units.line):
        raise OptionError(f"{units.counted} cannot be split into {count:,} folds.")
    dealt = np.empty(len(units.line), np.min_scalar_type(count))
    for fold in range(count):
        dealt[units.line[fold::count]] = fold
    return units.for_rows(dealt)


def lots(names: ArrayLike, length: int, seed: int) -> np.ndarray:
    """For each row a number from 0 up to 1, which depends only on its name and the seed."""
    values = np.asarray(names)
    if values.shape[:1] != (length,):
        raise OptionError(f"groups has shape {values.shape}, but the store has {length:,} samples.")
    seed = whole_number("seed", seed, 0)
    texts = (f"{seed}/{_as_text(name)}".encode(errors="surrogatepass") for name in values.tolist())
    digests = b"".join(hashlib.blake2b(text, digest_size=4).digest() for text in texts)
    return np.frombuffer(digests, "<u4") / 2**32


def stable_part(lots: np.ndarray, fraction: float) -> np.ndarray:
    _check_fraction(fraction)
    chosen = lots < fraction
    _check_none_is_empty(chosen, 2)
    return chosen


def stable_folds(lots: np.ndarray, count: int) -> np.ndarray:
    dealt = (lots * whole_number("The number of folds", count, 2)).astype(np.int64)
    _check_none_is_empty(dealt, count)
    return dealt


def _as_text(name: object) -> str:
    """A column of whole numbers turns into floats when it gains an empty cell."""
    return str(int(name) if isinstance(name, float) and name.is_integer() else name)


def _check_fraction(fraction: float) -> None:
    if not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise OptionError(f"The fraction is {fraction!r}; it must lie between 0 and 1.")


def _check_none_is_empty(parts: np.ndarray, count: int) -> None:
    if len(np.unique(parts)) < count:
        raise OptionError(
            "With so few samples or groups, stable=True leaves a part empty; try another seed."
        )


def _shuffled_by(strata: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """The rows by stratum, and within each at random.

    One sort of (stratum, random bits, row) in 63 bits is several times as fast as a shuffle.
    """
    row_bits, free_bits = len(strata).bit_length(), 63 - int(strata.max()).bit_length()
    keys = random.randint(0, 1 << (free_bits - row_bits), len(strata), np.int64)
    keys <<= row_bits
    keys |= np.arange(len(strata), dtype=np.min_scalar_type(-len(strata)))
    keys |= np.left_shift(strata, free_bits, dtype=np.int64)
    keys.sort()
    keys &= (1 << row_bits) - 1
    return keys


def _codes(name: str, given: ArrayLike, length: int) -> np.ndarray:
    """A small whole number for each row, equal where the values are equal."""
    values = np.asarray(given)
    if values.shape[:1] != (length,):
        raise OptionError(f"{name} has shape {values.shape}, but the store has {length:,} samples.")
    if values.dtype.kind == "f" and name == "stratify" and (np.nan_to_num(values) % 1).any():
        raise OptionError(
            "stratify has fractions, each of which would be a stratum; give bins instead, such as "
            "np.digitize(store.column(name), edges)."
        )
    if values.dtype == object:
        seen: dict[str, int] = {}
        values = np.fromiter((seen.setdefault(str(v), len(seen)) for v in values), np.int64, length)
    if values.ndim == 1 and values.dtype.kind == "i" and 0 <= np.ptp(values) < 2**16:
        return np.asarray(values - values.min()).astype(np.uint16)  # which NumPy sorts by radix
    return np.unique(values, axis=0 if values.ndim > 1 else None, return_inverse=True)[1].ravel()
