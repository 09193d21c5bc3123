"""Stores on an S3 server that the tests start on loopback."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import dali_pipes as dp
from dali_pipes import retries
from dali_pipes.store import remote
from tests.helpers import jpeg_files, pixels_of, write
from tests.servers import another_machine


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "in", jpeg_files("a/1.jpg", "b/2.jpg"))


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
    monkeypatch.setattr(retries, "ATTEMPTS", 2)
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


def test_a_folder_marker_does_not_occupy_a_url(s3, root):
    bucket = s3.url.split("/")[2]
    for key in ("store/", "store/_$folder$"):
        s3.fs.call_s3("put_object", Bucket=bucket, Key=key, Body=b"")
    assert len(dp.convert("folder", root, s3.url)) == 2


def test_a_missing_bucket_is_named(s3, root):
    with pytest.raises(dp.DaliPipesError, match=r"s3://no-such-bucket/store.*does not exist"):
        dp.convert("folder", root, "s3://no-such-bucket/store")


def test_streaming_from_s3_through_dropped_connections(s3, jpegs):
    s3.fs.put(str(jpegs.path), s3.url, recursive=True)
    s3.drops, crop = 2, {"transforms": [dp.transforms.CenterCrop(20)]}
    assert (pixels_of(dp.Store(s3.url, stream=True), **crop) == pixels_of(jpegs, **crop)).all()
    assert not s3.drops


def test_the_extra_for_google_cloud_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(dp.StoreError, match="extra 'gcs'"):
        dp.Store("gs://bucket/store")
