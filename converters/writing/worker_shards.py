"""Shards that the caller only lays out, and that an executor's workers write."""

import tarfile
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from functools import partial
from typing import NamedTuple

from dali_pipes.converters.source import Span
from dali_pipes.converters.writing import workers
from dali_pipes.converters.writing.shards import ShardWriter, shard_files
from dali_pipes.converters.writing.shared_destination import SharedDestination, spool_of
from dali_pipes.store.manifest import Checksum

_Rows = list[tuple[int, Mapping[str, bytes | Span]]]


class _Pending(NamedTuple):
    future: Future[dict[str, Checksum]]
    again: Callable[[], Future[dict[str, Checksum]]]
    #: The spool files that no later shard needs.
    spools: set[str]
    then: Callable[[], None] | None


class WorkerShards(ShardWriter):
    """At most `at_once` shards are being written. They count as finished in order."""

    def __init__(self, destination: SharedDestination, executor: Executor, at_once: int) -> None:
        super().__init__(destination.folder)
        self._destination, self._executor, self._at_once = destination, executor, at_once
        self._rows: _Rows = []
        self._pending: deque[_Pending] = deque()
        self._open_spool: list[str] = []
        self._used_spools: set[str] = set()

    @property
    def number(self) -> int:
        return len(self.checksums) + len(self._pending)

    def add(self, row: int, members: Mapping[str, bytes | Span]) -> dict[str, tuple[int, int, int]]:
        places, number, block = {}, self.number, tarfile.BLOCKSIZE
        for extension, data in members.items():
            length = data.length if isinstance(data, Span) else len(data)
            places[extension] = (number, self._size + block, length)
            self._size += block + length + -length % block
        self._rows.append((row, members))
        if self._pending and row % 64 == 0:
            self._collect(self._at_once)
        return places

    def release(self, data: Span) -> None:
        """Spool files are dropped once their shards are written."""

    def finish(self, then: Callable[[], None] | None = None) -> None:
        if not self._rows:
            return
        files = (data for _, members in self._rows for data in members.values())
        spools = list(dict.fromkeys([*self._open_spool, *filter(None, map(spool_of, files))]))
        task = partial(_write, self._destination, self.number, self._rows, self._used_spools)
        again = partial(workers.submit, self._executor, task)
        self._pending.append(_Pending(again(), again, set(spools[:-1]), then))
        self._rows, self._size = [], 0
        self._open_spool, self._used_spools = spools[-1:], set()
        self._collect(self._at_once)

    def wait(self) -> None:
        self._collect(0)

    def discard(self) -> None:
        self._rows = []
        self.wait()
        for number in range(self.number):
            for name in shard_files(number):
                self._destination.remove(name)
        self.checksums, self.indexes = {}, {}

    def close(self) -> None:
        for pending in self._pending:
            pending.future.cancel()

    def _collect(self, most_left: int) -> None:
        while self._pending and (len(self._pending) > most_left or self._pending[0].future.done()):
            future, again, spools, then = self._pending[0]
            name = shard_files(len(self.checksums))[0]
            with workers.naming_a_death(name):
                written = workers.result(future, again)
            self._pending.popleft()
            self.checksums[name] = written.pop(name)
            self.indexes |= written
            self._used_spools |= spools
            if then:
                then()


def _write(
    destination: SharedDestination, number: int, rows: _Rows, used_spools: set[str]
) -> dict[str, Checksum]:
    with destination.workbench() as folder:
        shards = ShardWriter(folder, number)
        try:
            for row, members in rows:
                shards.add(
                    row, {key: destination.at_hand(data, folder) for key, data in members.items()}
                )
            shards.finish()
        finally:
            shards.close()
        written = {**shards.checksums, **shards.indexes}
        for name in written:
            destination.deliver(folder / name)
    destination.drop(used_spools)
    return written
