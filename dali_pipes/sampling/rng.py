"""Random numbers as pure functions of (seed, epoch, position in the epoch).

Each sample has its own 64-bit key, and its n-th number is a hash of that key and n. What a sample
draws therefore depends neither on the batch around it nor on which rank or thread handles it.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

#: A number, or an array with one for each sample.
Bound: TypeAlias = float | np.ndarray
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def digest(*parts: object) -> int:
    """64 bits that differ for any two lists of parts, unlike sums such as `seed + epoch`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")


def _scramble(bits: np.ndarray) -> np.ndarray:
    """The finalizer of SplitMix64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


class BatchRng:
    """Random numbers for a batch. Every method gives an array with one row for each sample.

    Bounds may be numbers, or arrays that broadcast against `(batch, *shape)`. A transform must
    make the same calls in the same order whatever the batch holds.
    """

    def __init__(self, keys: np.ndarray, used: int = 0) -> None:
        self._keys, self._used = keys, used

    @classmethod
    def at(cls, seed: int, epoch: int, positions: np.ndarray) -> "BatchRng":
        """The numbers of the samples at these positions of an epoch."""
        start = np.uint64(digest("draws", seed, epoch))
        return cls(_scramble(positions.astype(np.uint64) * _GOLDEN + start))

    def stream(self, name: str) -> "BatchRng":
        """Separate numbers for one transform, so that adding another does not change them."""
        return BatchRng(self._keys ^ np.uint64(digest(name)))

    def shared(self) -> "BatchRng":
        """The first sample's numbers for all, for transforms that draw once a batch."""
        return BatchRng(np.full_like(self._keys, self._keys[0]))

    def repeated(self, times: int) -> "BatchRng":
        """Each sample's numbers several times, for the frames of a clip."""
        return BatchRng(np.repeat(self._keys, times))

    def subset(self, samples: np.ndarray) -> "BatchRng":
        """The numbers that some samples would draw from here on."""
        return BatchRng(self._keys[samples], self._used)

    def __len__(self) -> int:
        return len(self._keys)

    def uniform(
        self, low: Bound = 0.0, high: Bound = 1.0, shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        """Floats between `low` and `high`."""
        count = math.prod(shape)
        counters = np.arange(self._used + 1, self._used + count + 1, dtype=np.uint64)
        self._used += count
        bits = _scramble(self._keys[:, None] + counters * _GOLDEN) >> 12
        bits = bits.view(np.int64)  # which converts to floats several times as fast
        unit = (bits.reshape(len(self), *shape) + 0.5) * 2.0**-52  # never exactly 0 or 1
        values: np.ndarray = low + unit * (high - low)
        return values

    def integers(self, low: Bound, high: Bound, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Whole numbers from `low` up to, but not including, `high`."""
        values: np.ndarray = low + self.uniform(0, high - low, shape).astype(np.int64)
        return values

    def chance(self, p: Bound, shape: tuple[int, ...] = ()) -> np.ndarray:
        """True with probability `p`."""
        hits: np.ndarray = self.uniform(shape=shape) < p
        return hits

    def weighted(self, weights: Sequence[float]) -> np.ndarray:
        """Indices into `weights`, each as likely as its weight says."""
        bounds = np.cumsum(weights)
        return np.asarray(np.searchsorted(bounds[:-1], self.uniform(0, bounds[-1]), "right"))

    def normal(
        self, mean: Bound = 0.0, std: Bound = 1.0, shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        """Floats from a normal distribution."""
        radius = np.sqrt(-2 * np.log(self.uniform(shape=shape)))
        values: np.ndarray = mean + std * radius * np.cos(self.uniform(0, 2 * math.pi, shape))
        return values

    def beta(self, a: float, b: float, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Floats from a beta distribution."""
        from scipy.special import betaincinv

        return np.asarray(betaincinv(a, b, self.uniform(shape=shape)))

    def dirichlet(self, alpha: float, count: int) -> np.ndarray:
        """`count` shares that add up to one, from a symmetric Dirichlet distribution."""
        from scipy.special import gammaincinv

        gammas = gammaincinv(alpha, self.uniform(shape=(count,))) + 1e-300
        return np.asarray(gammas / gammas.sum(1, keepdims=True))
