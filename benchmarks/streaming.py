"""ImageNet training from a server that adds 30 ms to each request, against LitData and WebDataset.

python -m benchmarks.streaming PHOTOS [--threads N] [--contender NAME]

Each turn is a new process with an empty cache. It warms up on a small copy of the data, and then
times one whole epoch, from opening the dataset on. The server shares the cores, so during a turn of
"local" it answers again what the turn before has asked of it.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import dali_pipes as dp
from benchmarks.conversion import linked
from benchmarks.server_load import RecordingServer, replaying
from dali_pipes.aliases import Keywords
from dali_pipes.cores import usable_cores
from dali_pipes.tools.bench.race_setup import Epoch
from dali_pipes.tools.bench.workloads import CROP_SIDE, MEAN, STD

_BATCH, _DELAY, _SHARD, _WARM_UP = 64, 0.03, 64 << 20, 1200
_CONTENDERS = ("http", "local", "s3", "litdata", "webdataset")
_KEYS = {"aws_access_key_id": "bench", "aws_secret_access_key": "bench", "region_name": "us-east-1"}
_LOOPBACK_ONLY = {"AWS_EC2_METADATA_DISABLED": "true", "LITDATA_DISABLE_VERSION_CHECK": "1"}


def _ours(place: str, threads: int, **options: Any) -> Epoch:
    T = dp.transforms
    recipe = [T.RandomResizedCrop(CROP_SIDE), T.RandomHorizontalFlip(), T.Normalize(MEAN, STD)]
    store = dp.Store(place, **options)
    settings: Keywords = {"transforms": recipe, "device": "cpu", "num_threads": threads}
    return dp.Loader(store, _BATCH, train=True, shuffle="blocks", **settings)


def _decoded(recipe: Any, sample: Any) -> tuple[Any, int]:
    import torch
    from torchvision.io import decode_image

    file = torch.frombuffer(bytearray(sample["jpg"]), dtype=torch.uint8)
    return recipe(decode_image(file, mode="RGB")), int(sample["cls"])


def _loader(name: str, url: str, folder: Path, size: str, cores: int) -> Epoch:
    """The peers use torchvision's fastest recipe: v2 on uint8 tensors."""
    import torch
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(CROP_SIDE), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    decode, store = partial(_decoded, v2.Compose(steps)), f"{size}/store"
    s3 = {"endpoint_url": url, **_KEYS}
    if name == "local":
        return _ours(str(folder / store), cores)
    if name == "http":
        return _ours(f"{url}/{store}", cores, stream=True)
    if name == "s3":
        return _ours(f"s3://{store}", cores, stream=True, storage_options={"client_kwargs": s3})
    if name == "litdata":
        import litdata

        # Its fast S3 client takes only HTTPS, and no argument says otherwise.
        vars(litdata.streaming.downloader)["_OBSTORE_CLIENT_OPTIONS"]["allow_http"] = True
        dataset = litdata.StreamingDataset(
            f"s3://{size}/litdata",
            cache_dir=f"{os.environ['DALI_PIPES_CACHE']}/{size}",
            shuffle=True,
            storage_options=s3,
            transform=decode,
        )
        return litdata.StreamingDataLoader(dataset, batch_size=_BATCH, num_workers=cores)
    import webdataset

    shards = [f"{url}/{store}/{path.name}" for path in sorted((folder / store).glob("*.tar"))]
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False)
    return torch.utils.data.DataLoader(samples.shuffle(1000).map(decode), _BATCH, num_workers=cores)


def _turn(name: str, url: str, folder: str, threads: int) -> dict[str, float]:
    for size in ("small", "large"):
        start, first, count = time.perf_counter(), 0.0, 0
        for images, _ in _loader(name, url, Path(folder), size, threads):
            first, count = first or time.perf_counter() - start, count + len(images)
    return {"count": count, "rate": count / (time.perf_counter() - start), "first": first}


def _prepare(photos: Path, folder: Path, count: int, for_litdata: bool) -> None:
    files = linked(folder / "files", sorted(photos.absolute().glob("*/*")), count)
    store = dp.convert("folder", files, folder / "store", shard_size=_SHARD, exif="ignore")
    if for_litdata:
        from litdata.streaming import Cache

        (folder / "litdata").mkdir()
        cache = Cache(str(folder / "litdata"), chunk_bytes=_SHARD)
        for row, (file, label) in enumerate(iter(dp.Dataset(store, load_bytes=True))):
            cache[row] = {"jpg": file, "cls": int(label)}
        cache.done()
        cache.merge()


def main(
    photos: Path, count: int, rounds: int, threads: int, names: list[str], scratch: Path
) -> None:
    for size, length in (("small", _WARM_UP), ("large", count)):
        _prepare(photos, scratch / size, length, "litdata" in names)
    os.sync()
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    env = {**os.environ, "DALI_PIPES_CACHE": str(scratch / "cache"), **_LOOPBACK_ONLY}
    with RecordingServer(scratch, _DELAY) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in names * rounds:
            job = json.dumps([name, server.url, str(scratch), threads])
            command = [sys.executable, "-m", "benchmarks.streaming", "", "--turn", job]
            load = server.requests if name == "local" else []
            server.begin_turn()
            with replaying(server, load):
                turn = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
            if turn["count"] != count:
                raise dp.DaliPipesError(f"{name} gave {turn['count']:,} of {count:,} samples.")
            turns[name].append(turn)
            shutil.rmtree(scratch / "cache", ignore_errors=True)
        server.shutdown()
    baseline = "local" if "local" in names else names[0]
    for name, timings in turns.items():
        ratios = [a["rate"] / b["rate"] for a, b in zip(timings, turns[baseline], strict=True)]
        rate, first = (
            statistics.median(turn[key] for turn in timings) for key in ("rate", "first")
        )
        print(
            f"{name}: {rate:,.0f} a second, first batch after {first:.2f} s, "
            f"{statistics.median(ratios):.2f} of {baseline} "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=32_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--contender", action="append", choices=_CONTENDERS)
    parser.add_argument("--turn", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.turn:
        print(json.dumps(_turn(*given.turn)))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            chosen = given.contender or list(_CONTENDERS)
            main(given.folder, given.photos, given.rounds, given.threads, chosen, Path(temporary))
