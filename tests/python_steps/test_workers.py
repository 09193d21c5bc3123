"""Whatever goes wrong in a worker is an error, and no worker outlives its use."""

import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.wrappers.python_steps.transport import Channel
from tests.helpers import REPO, epoch, loader, python

SCRIPT = """
import os, signal, sys, time
import dali_pipes as dp

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

def hang(image):
    print(os.getpid(), flush=True)
    time.sleep(1000)

loader = dp.Loader(sys.argv[1], 2, transforms=[hang], num_workers=2, device="cpu")
list(loader)
"""


def process_of(image):
    return torch.tensor(os.getpid())


def are_gone(processes):
    def is_gone(process):
        try:
            return psutil.Process(int(process)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    deadline = time.monotonic() + 10
    while not all(map(is_gone, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return all(map(is_gone, processes))


class Unusual(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize("error", [KeyError("x"), OSError(2, "x"), Unusual(1, 2), StopIteration()])
def test_an_exception_arrives_at_its_batch_with_the_traceback_and_the_name(jpegs, error):
    def picky(image, row):
        if row == 9:
            raise error
        return image, row

    delivered = []
    with pytest.raises(dp.DaliPipesError) as raised:
        for _, rows in loader(jpegs, 4, transforms=[picky], target="index"):
            delivered += rows.tolist()
    assert delivered == list(range(8))
    assert f"picky failed on {jpegs.filename(9)}" in str(raised.value)
    assert "raise error" in str(raised.value) and __file__ in str(raised.value)
    assert isinstance(raised.value, type(error)) != isinstance(error, StopIteration)


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: sys.exit(3), "exit code 3"),
    ],
)
def test_a_worker_that_dies_is_an_error_and_the_next_pass_works(jpegs, tmp_path, end, cause):
    def fatal(image, row):
        if row == 9 and not (tmp_path / "cured").exists():
            end()
        return image, row

    with loader(jpegs, 4, transforms=[fatal], target="index") as made:
        with pytest.raises(dp.DaliPipesError, match=f"{cause}.*fatal"):
            list(made)
        (tmp_path / "cured").touch()
        assert len(list(made)) == 6


def test_a_result_that_cannot_be_sent_is_named(jpegs):
    with pytest.raises(dp.DaliPipesError, match="pickle"):
        epoch(jpegs, transforms=[lambda image: threading.Lock()])


@pytest.mark.parametrize("ending", ["break", "close", "drop"])
def test_workers_end_with_the_loop(jpegs, ending):
    made = loader(jpegs, 8, transforms=[process_of], num_workers=2)
    if ending == "break":
        processes, _ = next(iter(made))
    else:
        processes = torch.cat([processes for processes, _ in made])
        assert all(map(psutil.pid_exists, processes.tolist()))
    if ending == "close":
        made.close()
    if ending == "drop":
        del made
        gc.collect()
    assert are_gone(processes)


def test_workers_are_kept_until_a_function_has_changed(jpegs):
    settings = {"offset": 0}

    def step(image):
        return torch.tensor([os.getpid(), settings["offset"]])

    with loader(jpegs, 32, transforms=[step], num_workers=1) as made:
        ((first, _),), ((second, _),) = list(made), list(made)
        settings["offset"] = 5
        ((third, _),) = list(made)
    assert torch.equal(first, second) and third[0, 1] == 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_the_program_and_its_workers_even_if_they_hang(jpegs, number):
    command = [sys.executable, "-c", SCRIPT, jpegs.path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=REPO, start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline()
            workers = [child.pid for child in psutil.Process(process.pid).children()]
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert len(workers) == 2 and are_gone(workers)
    assert errors.count(b"KeyboardInterrupt") == (number == signal.SIGINT)


def test_a_script_needs_no_main_guard_and_may_exit_in_mid_epoch(jpegs):
    script = """
import sys, dali_pipes as dp
print("started")
side = 5
batches = iter(dp.Loader(sys.argv[1], 2, transforms=lambda x: x.resize((side, side)), device="cpu"))
print(*next(batches)[0].shape)
"""
    result = python("-c", script, jpegs.path)
    assert result.stdout.split() == ["started", "2", "3", "5", "5"]
    assert "Traceback" not in result.stderr


def test_pixels_pass_through_no_file_in_dev_shm_and_batches_keep_no_file_open(photos):
    def mapped_files(image):
        lines = Path("/proc/self/maps").read_text().splitlines()
        names = [line for line in lines if "dali-pipes" in line and "memfd" in line]
        return {"pixels": image, "shares_memory": bool(names)}

    epoch(photos, transforms=[T.Python(mapped_files, "tensor")])
    open_files = psutil.Process().num_fds()
    kept = epoch(photos, 2, transforms=[T.Python(mapped_files, "tensor")], repeats=4)
    assert kept[0][0]["shares_memory"].all()
    assert psutil.Process().num_fds() <= open_files


def test_workers_start_although_the_main_thread_has_used_pyav():
    """A child that another thread had forked would hang in freeing this thread's scaler."""
    script = """
import av, numpy as np
import dali_pipes as dp
av.VideoFrame(1920, 1080, "yuv420p").to_ndarray(format="rgb24")
loader = dp.Loader([(np.zeros((4, 4, 3), np.uint8), 1)], device="cpu")
print(len(list(loader)), dp.profile(loader, batches=2).stages[0].name)
"""
    assert python("-c", script, timeout=50).stdout == "1 reading\n"


def test_a_message_keeps_its_pixels_while_any_process_holds_them():
    ours, theirs = map(Channel, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))

    def passed(value):
        ours.send(torch.full((80, 90, 3), value).permute(2, 0, 1))
        return theirs.receive()

    with closing(ours), closing(theirs):
        kept = [passed(value) for value in range(12)]
        assert [image.unique().tolist() for image in kept] == [[value] for value in range(12)]
        assert kept[0].shape == (3, 80, 90)
        context = multiprocessing.get_context("fork")
        has_sent_more = context.Event()

        def check():
            has_sent_more.wait(30)
            assert (kept[-1].numpy() == 11).all()

        child = context.Process(target=check)
        child.start()
        kept.clear()
        later = [passed(99) for _ in range(12)]
        has_sent_more.set()
        child.join()
    assert child.exitcode == 0 and all((image == 99).all() for image in later)


def test_views_of_pixels_are_stacked_as_a_dataloader_stacks_them(jpegs):
    def as_view(image):
        return torch.from_numpy(np.float32(image.resize((80, 70)))).permute(2, 0, 1)

    (images, _), *_ = epoch(jpegs, 4, transforms=[as_view])
    (expected, _), *_ = epoch(jpegs, 4, transforms=[lambda image: as_view(image).contiguous()])
    assert images.is_contiguous() and torch.equal(images, expected)
