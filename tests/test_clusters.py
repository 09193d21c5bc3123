"""Locks and core counts, as file systems, schedulers and containers have them."""

import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor

import loky
import pytest

from dali_pipes import cores
from dali_pipes.cache import locked


@pytest.mark.parametrize("error", [None, errno.ENOSYS, errno.ENOLCK, errno.ESTALE])
def test_a_lock_has_one_holder(tmp_path, monkeypatch, error):
    flock, inside, calls = fcntl.flock, [], iter(range(1000))

    def failing(file, how):
        if error and how != fcntl.LOCK_UN and (error != errno.ESTALE or next(calls) % 2):
            raise OSError(error, os.strerror(error))
        flock(file, how)

    def hold(number):
        with locked(tmp_path / "store"):
            inside.append(number)
            time.sleep(0.01)
            inside.append(number)

    monkeypatch.setattr(fcntl, "flock", failing)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hold, range(8)))
    assert inside[::2] == inside[1::2]
    assert not os.listdir(tmp_path)


STEP = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_CPUS_ON_NODE=64"


@pytest.mark.parametrize(
    ("variables", "world_size", "bound", "quota", "share"),
    [
        ("", 1, 64, 64, 64),
        ("", 1, 64, 6, 6),  # a container
        ("LOCAL_WORLD_SIZE=4", 16, 64, 64, 16),  # torchrun
        ("LOCAL_WORLD_SIZE=4", 4, 64, 12, 3),
        ("", 16, 64, 64, 8),  # Lightning, on two machines of eight GPUs
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4", 8, 64, 64, 16),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=8(x2)", 16, 64, 64, 8),  # srun, without binding
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=8(x2)", 16, 8, 64, 8),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=6", 8, 48, 64, 6),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=1 LOCAL_WORLD_SIZE=8", 8, 64, 64, 8),  # srun torchrun
        ("SLURM_JOB_ID=1 SLURM_CPUS_ON_NODE=16 SLURM_TASKS_PER_NODE=16", 1, 16, 64, 16),  # sbatch
    ],
)
def test_a_rank_takes_its_share_of_the_cores(
    monkeypatch, variables, world_size, bound, quota, share
):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(bound)))
    monkeypatch.setattr(loky, "cpu_count", lambda: min(bound, quota))
    assert cores.share_of_cores(world_size, gpus=8) == share
