"""Nothing is lost when a conversion stops, and it can run on a cluster."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

import dali_pipes as dp
from dali_pipes.converters.writing.shards import ShardWriter
from dali_pipes.converters.writing.shared_destination import SharedDestination
from dali_pipes.errors import is_bug
from tests import clips
from tests.helpers import encoded, noise, python, said, write

pytestmark = pytest.mark.filterwarnings("ignore::dali_pipes.DaliPipesWarning")
SHARD = 300_000


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Enough files for worker processes, and the manifest of converting them undisturbed."""
    images = [encoded(noise(120, 120 + seed, seed=seed), quality=20) for seed in range(7)]
    files = {f"{row % 3}/{row:04}.jpg": images[row % 7] for row in range(2500)} | {
        "0/0003.jpg": b""
    }
    folder = tmp_path_factory.mktemp("many")
    root = write(folder / "in", files)
    return root, dp.convert("folder", root, folder / "out", workers=1, shard_size=SHARD).manifest


def command(root, out, *more):
    return ["-m", "dali_pipes", "convert", "folder", root, out, "--shard-size", str(SHARD), *more]


def started(root, out, *more):
    """A conversion that has finished at least one shard."""
    process = subprocess.Popen(
        [sys.executable, *command(root, out, *more)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    while not (out.with_name(f".{out.name}.partial") / "checkpoint.json").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)
    return process


def assert_continues(root, out, expected):
    with pytest.raises(dp.DaliPipesError, match="does not exist"):
        dp.Store(out)
    inode = (out.with_name(".out.partial") / "store/shard-000000.tar").stat()
    assert "Continuing after" in python(*command(root, out)).stderr
    assert dp.Store(out).manifest == expected
    assert (out / "shard-000000.tar").stat().st_mtime_ns == inode.st_mtime_ns
    assert os.listdir(out.parent) == ["out"]
    dp.Store(out).verify()


def test_after_kill_9(source, tmp_path):
    process = started(source[0], tmp_path / "out", "--workers", "2")
    children = psutil.Process(process.pid).children()
    process.kill()
    process.communicate(timeout=30)
    _, alive = psutil.wait_procs(children, 2)
    assert children
    assert all(child.status() == "zombie" for child in alive)
    assert_continues(source[0], tmp_path / "out", source[1])


def test_a_worker_whose_parent_died_while_it_started_does_not_stay():
    script = "from dali_pipes.processes import die_with_parent as die; die({}); print('alive')"
    assert python("-c", script.format(os.getpid())).stdout == "alive\n"
    assert python("-c", script.format(os.getpid() + 1), check=False).returncode == -signal.SIGKILL


def test_after_a_dead_worker(source, tmp_path):
    process = started(source[0], tmp_path / "out", "--workers", "2")
    children = psutil.Process(process.pid).children()
    next(child for child in children if "LokyProcess" in " ".join(child.cmdline())).kill()
    assert "error: A conversion worker died" in process.communicate(timeout=60)[1]
    assert_continues(source[0], tmp_path / "out", source[1])


def fill_the_disk(monkeypatch):
    original = ShardWriter._write

    def write_until_full(self, data):
        if len(self.checksums) == 2 and self.size > 5000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(self, data)

    monkeypatch.setattr(ShardWriter, "_write", write_until_full)


def test_after_a_full_disk(source, tmp_path, monkeypatch):
    fill_the_disk(monkeypatch)
    with pytest.raises(dp.DaliPipesError, match=r"No space left.*same command"):
        dp.convert("folder", source[0], tmp_path / "out", workers=1, shard_size=SHARD)
    assert_continues(source[0], tmp_path / "out", source[1])


def test_finished_shards_of_other_options_are_not_used(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(dp.DaliPipesError):
        fill_the_disk(patch)
        dp.convert(
            "folder", source[0], tmp_path / "out", workers=1, shard_size=SHARD, short_side=99
        )
    with ThreadPoolExecutor(3) as pool:
        store = dp.convert("folder", source[0], tmp_path / "out", executor=pool, shard_size=SHARD)
    assert store.manifest == source[1]


def test_of_several_ranks_one_converts(source, tmp_path):
    arguments = [sys.executable, *command(source[0], tmp_path / "out", "--json")]
    ranks = [
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        for _ in range(3)
    ]
    outputs = [rank.communicate(timeout=100) for rank in ranks]
    assert [json.loads(out)["samples"] for out, _ in outputs] == [2499] * 3
    assert sum(b"were skipped" in errors for _, errors in outputs) == 1


@pytest.fixture(scope="module")
def dask():
    from distributed import Client, LocalCluster

    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "env": {"AWS_EC2_METADATA_DISABLED": "true"},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_on_a_dask_cluster_that_loses_a_worker(source, tmp_path, dask):
    victim = next(iter(dask.run(os.getpid).values()))
    process = started(source[0], tmp_path / "out", "--dask", dask.scheduler.address)
    assert not psutil.Process(process.pid).children()
    os.kill(victim, signal.SIGKILL)
    assert process.poll() is None
    errors = process.communicate(timeout=100)[1]
    assert process.returncode == 0, errors
    assert dp.Store(tmp_path / "out").manifest == source[1]


@pytest.mark.parametrize("goes_on_there", [True, False])
def test_a_killed_conversion_on_dask_goes_on(source, tmp_path, dask, goes_on_there):
    there = ["--dask", dask.scheduler.address]
    process = started(source[0], tmp_path / "out", *there)
    process.kill()
    process.communicate(timeout=30)
    again = python(*command(source[0], tmp_path / "out", *there * goes_on_there))
    assert "Continuing after" in again.stderr
    assert dp.Store(tmp_path / "out").manifest == source[1]
    dp.Store(tmp_path / "out").verify()


@pytest.mark.parametrize("to_s3", [False, True])
@pytest.mark.parametrize("work", ["copy", "shrink", "video"])
def test_dask_workers_write_the_same_store_and_the_caller_writes_no_shard(
    tmp_path, dask, s3, cache, monkeypatch, work, to_s3
):
    name, options = "folder", {"shard_size": 30_000, "short_side": 80 if work == "shrink" else None}
    if work == "video":
        name = "video-folder"
        for n in range(5):
            clips.write_video(tmp_path / f"in/a/{n}.mkv", clips.numbered(9), sound=np.zeros(7000))
    else:
        write(tmp_path / "in", {f"a/{n}.jpg": encoded(noise(90, 90 + n)) for n in range(40)})
    expected = dp.convert(name, tmp_path / "in", tmp_path / "here", **options).manifest
    monkeypatch.delattr(ShardWriter, "_write")
    options |= {"out": s3.url, "storage_options": s3.options} if to_s3 else {}
    store = dp.convert(name, tmp_path / "in", executor=dask.get_executor(), **options)
    assert store.manifest == expected
    assert len(expected.shards) > 1
    if to_s3:
        assert not list(cache.rglob("*.tar"))
        assert len(s3.fs.find(s3.url)) == len(expected.files) + 1
    store.verify()


def test_a_stopped_conversion_to_a_url_goes_on_and_replaces_the_old_store(
    source, tmp_path, monkeypatch
):
    options = {"out": f"file://{tmp_path}/out", "shard_size": SHARD, "workers": 1}
    dp.convert([(noise(4, 4), 0)], **options)
    with ThreadPoolExecutor(1) as pool:
        options |= {"executor": pool, "overwrite": True}
        deliver, delivered = SharedDestination.deliver, []

        def failing_once(destination, file):
            delivered.append(file.name)
            if delivered.count("shard-000005.tar") == 1 and file.name == "shard-000005.tar":
                raise dp.StoreError("the network is down")
            deliver(destination, file)

        monkeypatch.setattr(SharedDestination, "deliver", failing_once)
        with pytest.raises(dp.StoreError, match="network is down"):
            dp.convert("folder", source[0], **options)
        assert len(dp.Store(tmp_path / "out")) == 1
        assert dp.convert("folder", source[0], **options).manifest.files == source[1].files
    assert delivered.count("shard-000002.tar") == 1
    dp.Store(tmp_path / "out").verify()


def test_where_workers_cannot_see_the_destination_the_caller_writes(source, dask):
    options = {"executor": dask.get_executor(), "shard_size": SHARD}
    store, warnings = said(dp.convert, "folder", source[0], "memory://only/here", **options)
    assert "A worker cannot reach out=" in warnings
    assert store.manifest == source[1]
    store.verify()


@pytest.mark.parametrize("error", [TypeError, AttributeError, NameError, ImportError])
def test_a_programming_error_is_not_reported_as_a_bad_sample(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error("a slip")

    class Slipping(list):
        def __getitem__(self, row):
            return fail() if row == 30 else (noise(4, 4), 0)

    with pytest.raises(error, match="a slip"):
        dp.convert(Slipping(range(40)))
    monkeypatch.setattr("dali_pipes.converters.writing.images.shrunk_size", fail)
    with pytest.raises(error, match="a slip"):
        dp.convert("folder", write(tmp_path, {"a/a.jpg": encoded()}), short_side=4)


def test_what_a_parser_raises_on_bad_bytes_is_no_programming_error():
    with pytest.raises(TypeError) as raised:
        Image.fromarray(np.zeros((2, 2, 7), np.uint8))
    assert not is_bug(raised.value)
