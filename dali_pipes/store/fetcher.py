"""Fetching ranges of a streamed store into the cache, on several connections."""

import bisect
import functools
import heapq
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar

import numpy as np

from dali_pipes.store.checked_file import CheckedFile
from dali_pipes.store.manifest import BLOCK
from dali_pipes.store.remote import CONNECTIONS
from dali_pipes.store.stream_cache import Range, StreamCache

#: A thread that sets this stops waiting for the network once it gives True.
gives_up: ContextVar[Callable[[], bool]] = ContextVar("gives_up", default=bool)
_EMPTY = np.zeros(0, np.uint8)


class Piece:
    """A cache entry that is on its way or has arrived. It is dropped once nobody holds it."""

    def __init__(self, entry: Range) -> None:
        self.entry, self.start, self.stop = entry, entry.start, entry.stop
        self.result: np.ndarray | BaseException | None = None
        self.begun, self.arrived = False, threading.Event()

    @property
    def failed(self) -> bool:
        return isinstance(self.result, BaseException)

    def bytes(self) -> np.ndarray:
        while self.result is None:
            if not self.arrived.wait(0.1) and gives_up.get()():
                raise InterruptedError("The loader was closed while it waited for the network.")
        if isinstance(self.result, BaseException):
            raise self.result
        return self.result


class Fetcher:
    """It serves one process. `files` are those that places count as shards."""

    def __init__(self, files: Sequence[CheckedFile], cache: StreamCache) -> None:
        self.process, self._cache = os.getpid(), cache
        self._files, self._by_key = files, {file.key: file for file in files}
        #: For each file: its pieces' starts in order, and the pieces. None lies within another.
        self._index: dict[str, tuple[list[int], list[weakref.ref[Piece]]]] = {}
        self._queue: list[tuple[bool, int, weakref.ref[Piece]]] = []
        self._lock, self._turns, self._threads = threading.Lock(), itertools.count(), 0

    def hold(self, places: np.ndarray) -> list[Piece]:
        """Start to fetch each (shard, offset, length), in this order."""
        entries = self._cache.reserve(
            Range(self._files[shard].key, start, min(stop, self._files[shard].size))
            for shard, start, stop in runs(places).tolist()
        )
        known: dict[str, dict[Range, Piece]] = {}
        with self._lock:
            for entry in entries:
                if entry.file not in known:
                    alive = (ref() for ref in self._index.get(entry.file, ((), ()))[1])
                    known[entry.file] = {
                        piece.entry: piece for piece in alive if piece and not piece.failed
                    }
                if entry not in known[entry.file]:
                    known[entry.file][entry] = Piece(entry)
            self._index |= {file: _indexed(pieces.values()) for file, pieces in known.items()}
        held = [known[entry.file][entry] for entry in entries]
        self._enqueue(held, ahead=True)
        return held

    def read(self, places: np.ndarray) -> list[np.ndarray]:
        """The bytes at each place. What is not on its way yet is fetched before all else."""
        listed = places.tolist()
        found = [self._covering(place) for place in listed]
        held: list[Piece] = []
        while missing := [index for index, pieces in enumerate(found) if pieces is None]:
            held += self.hold(places[missing])
            for index in missing:
                found[index] = self._covering(listed[index], even_failed=True)
        pieces_by_place = [pieces or [] for pieces in found]
        self._enqueue(itertools.chain.from_iterable(pieces_by_place), ahead=False)
        return [
            _joined(pieces, offset, length)
            for (_, offset, length), pieces in zip(listed, pieces_by_place, strict=True)
        ]

    def _covering(self, place: list[int], even_failed: bool = False) -> list[Piece] | None:
        """A piece that failed while it was read ahead counts as absent, and gets another chance."""
        shard, offset, length = place
        starts, refs = self._index.get(self._files[shard].key, ((), ()))
        pieces, end = [], offset + length
        while offset < end:
            index = bisect.bisect(starts, offset)
            piece = refs[index - 1]() if index else None
            if piece is None or piece.stop <= offset or (piece.failed and not even_failed):
                return None
            pieces.append(piece)
            offset = piece.stop
        return pieces

    def _enqueue(self, pieces: Iterable[Piece], ahead: bool) -> None:
        waiting = [piece for piece in pieces if not piece.begun]
        if not waiting:
            return
        with self._lock:
            for piece in waiting:
                heapq.heappush(self._queue, (ahead, next(self._turns), weakref.ref(piece)))
            more = min(len(waiting), CONNECTIONS - self._threads)
            self._threads += more
        for _ in range(more):
            threading.Thread(target=self._work, name="dali-pipes fetching", daemon=True).start()

    def _work(self) -> None:
        while piece := self._next():
            file, start, stop = piece.entry
            try:
                piece.result = self._cache.load(
                    piece.entry, functools.partial(self._by_key[file].read, start, stop)
                )
            except BaseException as error:
                piece.result = error
            piece.arrived.set()

    def _next(self) -> Piece | None:
        with self._lock:
            while self._queue:
                piece = heapq.heappop(self._queue)[2]()
                if piece and not piece.begun:
                    piece.begun = True
                    return piece
            self._threads -= 1
            return None


def runs(places: np.ndarray) -> np.ndarray:
    """The (shard, start, stop) of whole checksum blocks that cover the places, by first need.

    Neighbours are joined, also across a gap that adds at most a fifth, as an unused mask may.
    """
    places = places[places[:, 2] > 0].astype(np.int64)
    if not len(places):
        return places
    order = np.lexsort((places[:, 1], places[:, 0]))
    shards, offsets, lengths = places[order].T
    base = shards << 40  # which puts all shards on one line
    starts = base + offsets // BLOCK * BLOCK
    stops = np.maximum.accumulate(base + (offsets + lengths + BLOCK - 1) // BLOCK * BLOCK)
    apart = starts[1:] - stops[:-1] > np.minimum(lengths[1:], lengths[:-1]) // 5
    firsts = np.flatnonzero(np.append(True, apart))
    lasts = np.append(firsts[1:], len(order)) - 1
    joined = np.column_stack([shards[firsts], (starts - base)[firsts], (stops - base)[lasts]])
    return np.asarray(joined[np.argsort(np.minimum.reduceat(order, firsts))])


def _joined(pieces: list[Piece], offset: int, length: int) -> np.ndarray:
    """A range of a file, from the pieces that cover it. It waits for them."""
    slices = []
    for piece in pieces:
        slices.append(piece.bytes()[offset - piece.start :][:length])
        offset, length = offset + len(slices[-1]), length - len(slices[-1])
    return slices[0] if len(slices) == 1 else np.concatenate([_EMPTY, *slices])


def _indexed(pieces: Iterable[Piece]) -> tuple[list[int], list["weakref.ref[Piece]"]]:
    """Pieces overlap only where one has outlived its entry."""
    kept: list[Piece] = []
    for piece in sorted(pieces, key=lambda piece: (piece.start, -piece.stop)):
        if not kept or piece.stop > kept[-1].stop:
            kept.append(piece)
    return [piece.start for piece in kept], list(map(weakref.ref, kept))
