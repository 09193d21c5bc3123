"""Giving a run from a local copy the load that the server has put on a streamed run."""

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from benchmarks.slow_server import SlowServer
from dali_pipes.store.remote import CONNECTIONS


class Request(NamedTuple):
    #: When it arrived, counted from the start of the turn.
    seconds: float
    name: str
    start: int
    stop: int


class RecordingServer(SlowServer):
    def __init__(self, folder: Path, delay: float) -> None:
        super().__init__(folder, delay)
        self.begin_turn()

    def begin_turn(self) -> None:
        self.requests: list[Request] = []
        self._began = time.monotonic()

    def answer(self, request: Any, file: IO[bytes], start: int, stop: int) -> None:
        arrived = time.monotonic() - self.delay - self._began
        self.requests.append(Request(arrived, request.name, start, stop))
        super().answer(request, file, start, stop)


@contextmanager
def replaying(server: SlowServer, requests: Sequence[Request]) -> Iterator[None]:
    """Make the requests again, at the same times. The kernel drops the answers without a copy."""
    began, has_ended, local = time.monotonic(), threading.Event(), threading.local()
    unused = bytearray(1 << 22)

    def ask(request: Request) -> None:
        if has_ended.wait(began + request.seconds - time.monotonic()):
            return
        if not hasattr(local, "connection"):
            local.connection = socket.create_connection(("127.0.0.1", server.server_port))
        span = f"Range: bytes={request.start}-{request.stop - 1}"
        local.connection.sendall(f"GET /{request.name} HTTP/1.1\r\n{span}\r\n\r\n".encode())
        _, _, body = local.connection.recv(1024).partition(b"\r\n\r\n")
        left = request.stop - request.start - len(body)
        while left:
            flags = socket.MSG_TRUNC | socket.MSG_WAITALL
            left -= local.connection.recv_into(unused, min(left, len(unused)), flags)

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        answers = pool.map(ask, requests)
        try:
            yield
        finally:
            has_ended.set()
        list(answers)
