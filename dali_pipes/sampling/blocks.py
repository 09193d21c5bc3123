"""The block shuffle: an order that mixes well, and yet reads a store in long runs.

The epoch's samples, in the order in which they are stored, are cut into blocks of a few megabytes.
Many lanes each read one block at a time, from a random sample onwards and then from its start. The
epoch takes one sample from each lane in every round. The store is divided into as many equal
stretches as there are lanes, and the blocks that are open together come one from each stretch. A
store that is sorted by class therefore gives batches as varied as a full shuffle does.

Four lanes form a stream, and take its turns in a random order. Position `p` comes from stream
`p % streams`, so where the world size divides that number, no two ranks read the same block.

Saved checkpoints depend on every number and draw in this file.
"""

import math
from dataclasses import dataclass

import numpy as np

from dali_pipes.sampling.parts import Parts
from dali_pipes.store import DataSource

_BLOCK_BYTES, _LANES_A_STREAM = 4 << 20, 4
#: Small stores have fewer streams, so that each lane still reads `_LEAST_BYTES`.
_STREAMS, _LEAST_BYTES = (576, 384, 288, 192, 144, 96, 72, 48, 24, 16, 8), 100_000
#: What a sample takes in a shard beside its image: two tar headers, a label and padding.
_TAR_BYTES = 1792


@dataclass(frozen=True, eq=False)
class Blocks:
    """`stored` lists a loader's samples in the order of their bytes, `sample_bytes` each."""

    stored: np.ndarray
    sample_bytes: float

    @classmethod
    def of(cls, source: DataSource, parts: Parts | None) -> "Blocks":
        shards, offsets, lengths = source.read_column("image.place").T
        total = int(lengths.sum())
        if not source.images.form.is_array:
            total += len(source) * _TAR_BYTES
        rows = np.argsort((shards << 40) + offsets, kind="stable")
        stored = parts.of_rows(rows) if parts else rows
        return cls(stored.astype(np.min_scalar_type(len(stored))), total / len(stored))

    def lanes(self, count: int) -> int:
        """How many blocks are open at once in an epoch of `count` samples. 0 for a tiny one."""
        most = min(count * self.sample_bytes / _LEAST_BYTES, 6 * math.sqrt(count), count / 4)
        return next((n * _LANES_A_STREAM for n in _STREAMS if n * _LANES_A_STREAM <= most), 0)

    def block_length(self, count: int) -> int:
        """About how many samples a block has."""
        lanes = self.lanes(count)
        if not lanes:
            return 1
        return max(min(int(_BLOCK_BYTES / self.sample_bytes), count // lanes), 1)

    def shuffled(self, rows: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """An epoch of these samples, which may repeat."""
        lanes = self.lanes(len(rows))
        if not lanes:
            return random.permutation(rows)
        rows = np.roll(self._in_stored_order(rows), random.randint(len(rows)))
        rounds, rest = divmod(len(rows), lanes)
        # A layer is the blocks that are open together. The last has the round that is not full.
        layers = math.ceil(rounds / self.block_length(len(rows)))
        heights = np.diff(np.arange(layers + 1) * rounds // layers)
        sizes = np.repeat(heights[:, None], lanes, 1)
        sizes[-1, :rest] += 1
        stretches = random.random_sample((layers, lanes)).argsort(1)
        ranks_within = random.random_sample((layers, lanes)).argsort(0)
        numbers = stretches * layers + np.take_along_axis(ranks_within, stretches, 1)
        starts = np.append(0, sizes.ravel()[numbers.ravel().argsort()].cumsum())[numbers]
        firsts = random.randint(0, sizes)

        def read(layer: int, turn: np.ndarray | int, lane: np.ndarray) -> np.ndarray:
            within = (firsts[layer, lane] + turn) % sizes[layer, lane]
            return np.asarray(rows[starts[layer, lane] + within].ravel())

        epoch, streams = [], lanes // _LANES_A_STREAM
        for layer, height in enumerate(heights.tolist()):
            shifts = np.tile(random.randint(0, _LANES_A_STREAM, (height, streams)), _LANES_A_STREAM)
            order = (np.arange(lanes) + shifts * streams) % lanes
            epoch.append(read(layer, np.arange(height)[:, None], order))
        return np.concatenate([*epoch, read(layers - 1, heights[-1], np.arange(rest))])

    def in_runs(self, rows: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """The samples in shuffled runs of a few blocks, so that any stretch of them is compact."""
        length = 4 * self.block_length(len(rows)) if self.lanes(len(rows)) else 1
        runs = random.permutation(math.ceil(len(rows) / length))
        indices = (runs[:, None] * length + np.arange(length)).ravel()
        return np.asarray(self._in_stored_order(rows)[indices[indices < len(rows)]])

    def _in_stored_order(self, rows: np.ndarray) -> np.ndarray:
        """Each sample once, then again those that come twice, and so on."""
        left, counts = self.stored, np.bincount(rows, minlength=len(self.stored))
        passes: list[np.ndarray] = []
        for earlier_passes in range(counts.max(initial=0)):
            left = left[counts[left] > earlier_passes]
            passes.append(left)
        return np.concatenate([self.stored[:0], *passes])
