"""Stores on an S3 server that the tests start on loopback."""

import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import dali_pipes as dp
from dali_pipes.store import remote
from tests.helpers import jpeg_files, pixels_of, write


class Flaky:
    """Notes the shards that are fetched, and cuts off the first `drops` in mid-body."""

    def __init__(self):
        self.app, self.fetched, self.drops = DomainDispatcherApplication(create_backend_app), [], 0

    def __call__(self, environ, start_response):
        body = b"".join(self.app(environ, start_response))
        if environ["REQUEST_METHOD"] == "GET" and environ["PATH_INFO"].endswith(".tar"):
            self.fetched.append(environ["PATH_INFO"])
            if self.drops:
                self.drops -= 1
                yield body[: len(body) // 2]
                environ["werkzeug.socket"].shutdown(2)
                return
        yield body


@pytest.fixture
def s3(monkeypatch):
    flaky = Flaky()
    server = make_server("127.0.0.1", 0, flaky, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{server.port}"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    flaky.fs, bucket = fsspec.filesystem("s3"), uuid.uuid4().hex
    flaky.fs.mkdir(bucket)
    flaky.url = f"s3://{bucket}/store"
    yield flaky
    server.shutdown()


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "in", jpeg_files("a/1.jpg", "b/2.jpg"))


def another_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("DALI_PIPES_CACHE", str(tmp_path / uuid.uuid4().hex))


def test_convert_to_a_url_and_load_elsewhere_through_a_dropped_connection(
    s3, root, tmp_path, monkeypatch
):
    made = dp.convert("folder", root, s3.url, shard_size=1)
    assert dp.convert("folder", root, s3.url).path == made.path
    assert not s3.fetched
    another_machine(monkeypatch, tmp_path)
    s3.drops = 1
    with ThreadPoolExecutor(3) as ranks:
        (path,) = {store.path for store in ranks.map(dp.Store, [s3.url] * 3)}
    assert (len(s3.fetched), s3.drops) == (3, 0)
    assert path != made.path
    dp.Store(path).verify()
    assert (pixels_of(s3.url, indices=[1]) == pixels_of(made, indices=[1])).all()


def test_overwrite_keeps_the_old_store_until_the_new_one_is_whole(s3, root, tmp_path, monkeypatch):
    dp.convert("folder", root, s3.url)
    write(root, jpeg_files("a/3.jpg"))
    with pytest.raises(dp.DaliPipesError, match="source files have changed"):
        dp.convert("folder", root, s3.url)
    with monkeypatch.context() as patch:
        patch.setattr(remote.manifest, "dumps", fail_for_a_subfolder(remote.manifest.dumps))
        with pytest.raises(dp.DaliPipesError, match="denied"):
            dp.convert("folder", root, s3.url, overwrite=True)
    another_machine(monkeypatch, tmp_path)
    assert len(dp.Store(s3.url)) == 2
    dp.convert("folder", root, s3.url, overwrite=True)
    another_machine(monkeypatch, tmp_path)
    assert len(dp.Store(s3.url)) == 3
    assert sum(name.endswith(".tar") for name in s3.fs.find(s3.url)) == 1
    s3.fs.get(s3.url, str(tmp_path / "by-hand"), recursive=True)
    dp.Store(tmp_path / "by-hand").verify()


def fail_for_a_subfolder(dumps):
    def failing(manifest):
        if manifest.folder:
            raise PermissionError("denied")
        return dumps(manifest)

    return failing


def test_damage_and_foreign_files_are_refused(s3, jpegs, root, cache, monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 2)
    s3.fs.pipe(f"{s3.url}/notes.txt", b"mine")
    with pytest.raises(dp.DaliPipesError, match="no manifest"):
        dp.Store(s3.url)
    with pytest.raises(dp.DaliPipesError, match=r"notes\.txt and is not a store"):
        dp.convert("folder", root, s3.url, overwrite=True)
    for path in jpegs.path.iterdir():
        s3.fs.pipe(f"{s3.url}/{path.name}", path.read_bytes() + b"x" * (path.suffix == ".tar"))
    with pytest.raises(dp.DaliPipesError, match=r"shard-000000\.tar failed 2 times.*checksum"):
        dp.Store(s3.url)
    (copy,) = (cache / "remote").iterdir()
    assert not {"manifest.json", "shard-000000.tar"} & set(os.listdir(copy))
