"""Servers on the loopback address, with faults to inject."""

import threading
import uuid
from contextlib import contextmanager

import fsspec

from benchmarks.slow_server import SlowServer


class FaultyServer(SlowServer):
    """Each request for a name that ends in `victim` meets the next of the `faults`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.faults, self.victim, self.stopped = iter(()), ".tar", threading.Event()

    def answer(self, request, file, start, stop):
        fault = next(self.faults, None) if request.name.endswith(self.victim) else None
        if fault is None:
            return super().answer(request, file, start, stop)
        request.close_connection = True
        if isinstance(fault, int):
            return request.send_error(fault)
        if fault == "busy":
            request.send_response(429)
            request.send_header("Retry-After", "60")
            return request.end_headers()
        if fault == "no ranges":
            del request.headers["Range"]
            return super().answer(request, file, 0, request.size)
        data = bytearray(file.read()[start:stop])
        if fault == "corrupt":
            data[len(data) // 2] ^= 1
        else:
            del data[len(data) // 2 :]
        request.begin(start, start + len(data) if fault == "short" else stop)
        request.wfile.write(data)  # and then "cut" hangs up
        if fault == "stall":
            self.stopped.wait(60)

    def fetched(self, ending=(".tar", "image.npy")):
        return sum(stop - start for name, start, stop in self.served if name.endswith(ending))


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class S3:
    """moto. It notes the shards that are fetched, and cuts off the first `drops` in mid-body."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.app, self.fetched, self.drops = DomainDispatcherApplication(create_backend_app), [], 0
        self.may_create_buckets = True

    def __call__(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if method == "PUT" and "/" not in path.strip("/") and not self.may_create_buckets:
            start_response("403 Forbidden", [])
            yield b"<Error><Code>AccessDenied</Code></Error>"
            return
        body = b"".join(self.app(environ, start_response))
        if method == "GET" and path.endswith(".tar"):
            self.fetched.append(path)
            if self.drops:
                self.drops -= 1
                yield body[: len(body) // 2]
                environ["werkzeug.socket"].shutdown(2)
                return
        yield body


@contextmanager
def s3_server(monkeypatch):
    """Its `url` lies in a new bucket, which the credentials could not have created."""
    from werkzeug.serving import make_server

    s3 = S3()
    with serving(make_server("127.0.0.1", 0, s3, threaded=True)) as server:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        endpoint = f"http://127.0.0.1:{server.port}"
        s3.options = {"key": "test", "secret": "test", "endpoint_url": endpoint}
        monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
        s3.fs, bucket = fsspec.filesystem("s3"), uuid.uuid4().hex
        s3.fs.mkdir(bucket)
        s3.url, s3.may_create_buckets = f"s3://{bucket}/store", False
        yield s3


def another_machine(monkeypatch, tmp_path):
    """An empty cache."""
    monkeypatch.setenv("DALI_PIPES_CACHE", str(folder := tmp_path / uuid.uuid4().hex))
    return folder
