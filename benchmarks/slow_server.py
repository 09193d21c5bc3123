"""A web server on the loopback address that answers late, as an object store does.

S3 clients can read it too, with the first folder as the bucket.
"""

import os
import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit


class SlowServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder: Path, delay: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay = folder.resolve(), delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: Each request's (name, start, stop).
        self.served: list[tuple[str, int, int]] = []

    def answer(self, request: "_Handler", file: IO[bytes], start: int, stop: int) -> None:
        request.begin(start, stop)
        while start < stop:
            start += os.sendfile(request.connection.fileno(), file.fileno(), start, stop - start)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: SlowServer

    def do_GET(self) -> None:
        time.sleep(self.server.delay)
        self.name = unquote(urlsplit(self.path).path).lstrip("/")
        path = (self.server.folder / self.name).resolve()
        if not (path.is_relative_to(self.server.folder) and path.is_file()):
            return self.send_error(404)
        self.size = path.stat().st_size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(wanted[1]) if wanted else 0
        stop = min(int(wanted[2]) + 1, self.size) if wanted and wanted[2] else self.size
        if self.command == "HEAD":
            return self.begin(start, stop)
        if start >= stop:
            return self.send_error(416)
        self.server.served.append((self.name, start, stop))
        with path.open("rb") as file:
            self.server.answer(self, file, start, stop)

    do_HEAD = do_GET

    def begin(self, start: int, stop: int) -> None:
        self.send_response(206 if "Range" in self.headers else 200)
        if "Range" in self.headers:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{self.size}")
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", f'"{self.size}"')
        self.send_header("Last-Modified", self.date_time_string(0))
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass
