"""A streamed store gives what a local copy gives, and fetches little else."""

import multiprocessing
import pickle
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from itertools import islice, repeat
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dali_pipes as dp
from dali_pipes import retries
from dali_pipes import transforms as T
from dali_pipes.store import remote
from dali_pipes.store.stream_cache import Range, StreamCache
from tests import clips
from tests.helpers import REPO, encoded, epoch, loader, noise, python, rows_of, write
from tests.servers import another_machine

COUNT = 4096
CROP = {"transforms": [T.RandomResizedCrop(8)]}
TRAIN = {"train": True, "shuffle": "blocks", "target": "index", **CROP}


@pytest.fixture(scope="module")
def large(stores):
    """130 MB, sorted by class. Padding makes its images large, and leaves them quick to decode."""
    files = [encoded(noise(16, 16, seed=seed), comment=bytes(30_000)) for seed in range(61)]
    samples = [(files[row % 61], row // 64) for row in range(COUNT)]
    return dp.convert(samples, out=stores / "large", shard_size=16 << 20, exif="ignore")


def streamed(web, store, **options):
    return dp.Store(web.at(store.path), stream=True, **options)


def size_of(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size * path.is_file()
    return total


def assert_same(found, expected):
    assert len(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_an_epoch_is_the_local_one_and_fetches_each_byte_once(web, large):
    store = streamed(web, large)
    assert (store.labels == large.labels).all()
    assert not web.fetched()
    found = epoch(store, 32, **{**TRAIN, "shuffle": None})
    assert_same(found, epoch(large, 32, **TRAIN))
    assert sorted(rows_of(found)) == list(range(COUNT))
    assert web.fetched() <= size_of(large.path)
    web.served.clear()
    assert_same(epoch(streamed(web, large), 32, **TRAIN), found)
    assert not web.fetched()


def test_the_first_batch_needs_little(web, large):
    with loader(streamed(web, large), 8, **TRAIN) as batches:
        next(iter(batches))
    assert 0 < web.fetched() < size_of(large.path) / 10


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_each_rank_fetches_its_share(web, large, world_size, monkeypatch, tmp_path):
    rows = []
    for rank in range(world_size):
        cache = another_machine(monkeypatch, tmp_path)
        web.served.clear()
        rows += rows_of(epoch(streamed(web, large), 32, rank=rank, world_size=world_size, **TRAIN))
        assert web.fetched() <= 1.3 * size_of(large.path) / world_size
        shutil.rmtree(cache)
    assert sorted(rows) == list(range(COUNT))


def test_a_resume_on_another_world_size_fetches_nothing_that_it_has_passed(web, large):
    with loader(large, 64, **TRAIN) as first:
        batches = iter(first)
        passed, state = rows_of(islice(batches, 40)), first.state_dict()
        expected = {int(row): image for pair in batches for image, row in zip(*pair, strict=True)}
    found = []
    for rank in range(3):
        with loader(streamed(web, large), 16, rank=rank, world_size=3, **TRAIN) as resumed:
            resumed.load_state_dict(state)
            found += [(int(r), image) for pair in resumed for image, r in zip(*pair, strict=True)]
    assert len(found) == COUNT - len(passed)
    assert_same(dict(found), expected)
    needed = {  # bytes are fetched in blocks of 16 KiB, each with its checksum
        (f"{shard:06}.tar", block)
        for shard, offset, length in large.source.read_column("image.place")[list(expected)]
        for block in range(offset >> 14, ((offset + length) >> 14) + 1)
    }
    shards = [(name[-10:], *span) for name, *span in web.served if name.endswith(".tar")]
    assert {(name, at >> 14) for name, a, b in shards for at in range(a, b, 1 << 14)} <= needed
    with pytest.raises(dp.OptionError, match="shuffle"):
        loader(large, **{**TRAIN, "shuffle": True}).load_state_dict(state)


@pytest.mark.parametrize(
    "view",
    [
        lambda store, other: store,
        lambda store, other: store.select([20, 3, 3, 11]),
        lambda store, other: store.with_columns(weight=np.arange(len(store))),
        lambda store, other: dp.concat([other, store]),
        lambda store, other: dp.concat([store.select(range(9)), other], weights=[3, 1]),
    ],
)
@pytest.mark.parametrize("options", [TRAIN, {**TRAIN, "shuffle": True}, CROP])
def test_views_and_mixes(web, jpegs, view, options):
    found = epoch(view(streamed(web, jpegs), jpegs), **options)
    assert_same(found, epoch(view(jpegs, jpegs), **options))
    assert web.fetched()


def test_arrays_masks_and_partners(web, tiny, scenes):
    for store, options in (
        (tiny, TRAIN),
        (scenes, {}),
        (scenes, {"train": True, "shuffle": "blocks", "transforms": [T.Mosaic(32)]}),
    ):
        assert_same(epoch(streamed(web, store), 2, **options), epoch(store, 2, **options))


@pytest.mark.parametrize("codec", ["jpeg", "vp9", "source"])
def test_video_with_sound(web, tmp_path, codec):
    sound = np.sin(np.arange(32_000) / 9) / 2
    for name in ("a/1.mkv", "b/2.mkv"):
        clips.write_video(tmp_path / "in" / name, clips.numbered(40), sound=sound)
    store = dp.convert("video-folder", tmp_path / "in", codec=codec)
    for options in ({}, {"train": True, "shuffle": "blocks"}):
        options |= {"frames_per_clip": 5, "target": ("audio", "label")}
        assert_same(epoch(streamed(web, store), **options), epoch(store, **options))


def test_a_dataset_in_worker_processes_and_a_pickle(web, jpegs):
    dataset = dp.Dataset(store := streamed(web, jpegs), backend="numpy")
    expected = [torch.tensor(image) for image, _ in dp.Dataset(jpegs, backend="numpy")]
    assert_same(torch.tensor(dataset[0][0]), expected[0])
    context = multiprocessing.get_context("fork")
    forked = torch.utils.data.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context=context
    )
    assert_same([image for image, _ in forked], expected)
    assert_same(epoch(pickle.loads(pickle.dumps(store))), epoch(jpegs))


@pytest.mark.parametrize("name", ["array", "scenes", "jpeg", "vp9"])
def test_a_store_of_the_first_release(web, tmp_path, name):
    store = dp.Store(shutil.copytree(REPO / "tests/stores/v1" / name, tmp_path / name))
    with pytest.warns(dp.DaliPipesWarning, match="no checksums for parts"):
        assert_same(epoch(streamed(web, store)), epoch(store))


def test_the_cache_keeps_to_the_limit_that_a_refusal_names(web, large, cache):
    with pytest.raises(dp.OptionError, match="too small for the block shuffle") as refusal:
        loader(streamed(web, large, cache_limit=1 << 20), 32, **TRAIN)
    limit = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    assert limit < size_of(large.path) / 2
    found = []
    for batch in loader(streamed(web, large, cache_limit=limit), 32, **TRAIN):
        found.append(batch)
        assert len(found) % 4 or size_of(cache) <= limit
    assert_same(found, epoch(large, 32, **TRAIN))


READER = """
import sys, dali_pipes as dp
for file, _ in dp.Dataset(dp.Store(sys.argv[1], stream=True), load_bytes=True): pass
"""


def test_processes_share_the_cache_and_a_killed_one_does_no_harm(web, photos, cache):
    web.faults = repeat("stall")
    with subprocess.Popen([sys.executable, "-c", READER, web.at(photos.path)]) as victim:
        while not web.fetched():
            assert victim.poll() is None
            time.sleep(0.01)
        victim.kill()
    web.faults, web.served = iter(()), []
    command = [sys.executable, "-c", READER, web.at(photos.path)]
    assert [rank.wait(100) for rank in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert_same(epoch(streamed(web, photos)), epoch(photos))
    assert web.fetched() <= size_of(photos.path)


@pytest.mark.parametrize("harm", ["flip", "cut", "delete", "table"])
def test_a_damaged_cache_is_filled_again(web, photos, cache, harm):
    python("-c", READER, web.at(photos.path))
    for path in (cache / "stream").glob("*.sqlite" if harm == "table" else "*-*"):
        data = path.read_bytes()
        path.write_bytes(data[:100] if harm == "cut" else data[::-1])
        if harm == "delete":
            path.unlink()
    web.served.clear()
    assert_same(epoch(streamed(web, photos)), epoch(photos))
    assert web.fetched()


@pytest.mark.parametrize("fault", [500, 503, "short", "cut", "corrupt", "stall"])
def test_a_fault_is_retried_and_then_raised_with_the_url(web, photos, fault, monkeypatch, tmp_path):
    if fault == "stall":
        monkeypatch.setattr(remote, "SILENCE", 0.3)
    store, options = streamed(web, photos), {"indices": [5]}
    web.faults = iter([fault] * 3)
    assert_same(epoch(store, **options), epoch(photos, **options))
    assert next(web.faults, None) is None
    another_machine(monkeypatch, tmp_path)
    web.faults = repeat(fault)
    with pytest.raises(dp.StoreError, match=rf"{web.at(photos.path)}/shard-000000\.tar failed 7"):
        epoch(streamed(web, photos), **options)


@pytest.mark.parametrize("victim", [".crc", ".npy"])
def test_checksums_and_columns_are_checked_too(web, photos, victim):
    web.victim, web.faults = victim, iter(["corrupt"] * 3)
    assert_same(epoch(streamed(web, photos)), epoch(photos))
    assert next(web.faults, None) is None


def test_closing_does_not_wait_for_the_network(web, large):
    batches = loader(streamed(web, large), 8, **TRAIN)
    web.faults = iter([None] * 32 + ["stall"] * 1000)
    next(iter(batches))
    batches.close()
    assert next(web.faults) == "stall"


@pytest.mark.parametrize("stream", [False, True])
def test_a_cached_store_needs_no_server(web, jpegs, stream):
    epoch(dp.Store(web.at(jpegs.path), stream=stream))
    web.victim, web.faults = "", repeat(503)
    with pytest.warns(dp.DaliPipesWarning, match="as the cache has it"):
        assert_same(epoch(dp.Store(web.at(jpegs.path), stream=stream)), epoch(jpegs))


def test_verify_reads_everything_and_keeps_nothing(web, jpegs, tmp_path, cache):
    copy = dp.Store(shutil.copytree(jpegs.path, tmp_path / "copy"))
    store = streamed(web, copy)
    store.verify()
    write(copy.path, {"shard-000000.tar": (copy.path / "shard-000000.tar").read_bytes()[::-1]})
    with pytest.raises(dp.StoreError, match=r"differs for shard-000000\.tar"):
        store.verify()
    assert not list(cache.rglob("*.tar"))


def test_misplaced_options_are_refused(jpegs):
    with pytest.raises(dp.OptionError, match="needs a URL"):
        dp.Store(jpegs.path, stream=True)
    with pytest.raises(dp.OptionError, match="stream=True"):
        dp.Store(jpegs.path, cache_limit=1 << 30)
    with pytest.raises(dp.OptionError, match="cache_limit"):
        dp.Store(f"file://{jpegs.path}", stream=True, cache_limit="10GB")
    with pytest.raises(dp.OptionError, match="blocks"):
        loader(jpegs, shuffle="block")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("damage", [lambda data: data[:-1] + b"\x01", lambda data: data[:-8]])
def test_a_damaged_column_in_the_cache_is_fetched_again(web, jpegs, cache, stream, damage):
    dp.Store(web.at(jpegs.path), stream=stream)
    (column,) = cache.glob("remote/*/label.npy")
    column.write_bytes(damage(column.read_bytes()))
    assert (dp.Store(web.at(jpegs.path), stream=stream).labels == jpegs.labels).all()


@pytest.mark.parametrize("status", [401, 403])
def test_a_denial_is_final_even_for_a_cached_store(web, jpegs, status):
    streamed(web, jpegs)
    web.victim, web.faults = "manifest.json", iter([status])
    with pytest.raises(dp.StoreError, match=f"failed: {status}"):
        streamed(web, jpegs)


def test_a_server_that_asks_for_time_gets_it_up_to_a_limit(web, jpegs, monkeypatch):
    pauses = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=pauses.append))
    web.victim, web.faults = "manifest.json", iter(["busy"] * 2)
    assert len(streamed(web, jpegs)) == len(jpegs) and pauses == pytest.approx([60, 60], abs=1)
    web.victim, web.faults = ".tar", repeat("busy")
    with pytest.raises(dp.StoreError, match="more than 300 s of waiting"):
        dp.Dataset(streamed(web, jpegs))[0]


def test_a_server_without_ranges_sends_one_shard_at_most(web, large):
    web.faults = repeat("no ranges")
    with pytest.raises(dp.StoreError, match="needs range requests"):
        epoch(streamed(web, large), 64, **TRAIN)
    assert sum(name.endswith(".tar") for name, _, _ in web.served) == 1


def test_what_is_in_use_is_not_evicted_and_counts_towards_the_limit(tmp_path):
    cache, size = StreamCache(tmp_path / "stream", 1 << 20), 300_000
    held = []
    for number in range(6):
        (entry,) = cache.reserve([Range(f"file{number}", 0, size)])
        held.append(cache.load(entry, lambda number=number: bytes([number]) * size))
    assert [values[-1] for values in held] == list(range(6))
    with open("/proc/self/maps") as maps:
        mapped = [line for line in maps if str(tmp_path) in line]
    assert len(mapped) == 3 and not any("(deleted)" in line for line in mapped)
    held.clear()
    cache.reserve([Range("later", 0, size)])
    assert len(list(cache.folder.glob("later*"))) == 1
