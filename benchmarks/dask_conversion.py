"""The CPU time of the process that calls `convert`, against that of a local Dask cluster's workers.

python -m benchmarks.dask_conversion PHOTOS

The scheduler has a process of its own, as on a real cluster.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distributed import Client, LocalCluster

from benchmarks.conversion import linked
from dali_pipes.converters.convert import convert
from dali_pipes.cores import usable_cores

_PHOTOS = 32_000


def _measure(address: str, root: Path) -> None:
    with Client(address) as client:
        for short_side in (None, 256):
            workers, caller = sum(client.run(time.process_time).values()), time.process_time()
            store = convert(
                "folder",
                root,
                root.with_name("store"),
                short_side=short_side,
                overwrite=True,
                executor=client.get_executor(),
                workers=usable_cores(),
            )
            caller = time.process_time() - caller
            workers = sum(client.run(time.process_time).values()) - workers
            columns = sum(path.stat().st_size for path in store.path.glob("*.npy"))
            print(
                f"short_side={short_side}: a photo costs the caller {caller / _PHOTOS * 1e6:.0f} "
                f"microseconds and the workers {workers / _PHOTOS * 1e6:.0f}, a share of "
                f"{caller / workers:.3f}; its columns take {columns / _PHOTOS:.0f} bytes"
            )


def main(photos: Path, scratch: Path) -> None:
    root = linked(scratch / "photos", sorted(photos.absolute().glob("*/*")), _PHOTOS)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=usable_cores(), **options) as cluster:
        module = "benchmarks.dask_conversion"
        command = [sys.executable, "-m", module, os.fspath(root), cluster.scheduler_address]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        _measure(sys.argv[2], Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(sys.argv[1]), Path(folder))
