"""Nothing hangs or leaks, however a loop ends."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.tools.profiling.usage import private_megabytes
from tests.helpers import epoch, loader, python, rows_of
from tests.recipes import RECIPES

SCRIPT = Path(__file__).parent / "scripts/lifecycle.py"


def threads():
    gc.collect()
    names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    ours = [thread for thread in threading.enumerate() if thread.name == "dali-pipes"]
    return sum("DALI" in name for name in names) + len(ours)


@pytest.mark.parametrize("ending", ["close", "exception", "forget"])
def test_threads_end_with_the_loader(jpegs, ending):
    before = threads()
    batches = loader(jpegs, 2)
    running = iter(batches)
    next(running)
    assert threads() > before
    if ending == "close":
        batches.close()
        batches.close()
        for action in (lambda: next(running), lambda: iter(batches)):
            with pytest.raises(dp.DaliPipesError, match="closed"):
                action()
    elif ending == "exception":
        with pytest.raises(KeyError), batches:
            raise KeyError
    else:
        del batches, running
    assert threads() <= before


def test_two_loaders_at_once(jpegs, tiny):
    with loader(jpegs, 4, target="index") as one, loader(tiny, 7, target="index") as other:
        first, second = zip(*zip(one, other, strict=True), strict=True)
    assert (rows_of(first), rows_of(second)) == (list(range(23)), list(range(40)))


def test_an_error_in_the_feed_reaches_the_caller_at_its_batch(tiny):
    broken = {17}

    def check(row):
        if row in broken:
            raise KeyError(row)
        return row

    with loader(tiny, 4, target="index", target_transform=check) as batches:
        seen = []
        with pytest.raises(KeyError, match="17"):
            seen.extend(batches)
        assert rows_of(seen) == list(range(16))
        assert batches.state_dict()["position"] == 16
        broken.clear()
        assert rows_of(batches) == list(range(40))


def test_a_decode_error_names_the_file(jpegs, tmp_path):
    copy = shutil.copytree(jpegs.path, tmp_path / "copy")
    with (copy / "shard-000000.tar").open("r+b") as shard:
        shard.seek(jpegs.source.read_column("image.place")[13, 1])
        shard.write(bytes(300))
    with pytest.raises(dp.DaliPipesError, match=f"{jpegs.filename(13)}.*cannot be decoded"):
        epoch(copy, 4, transforms=RECIPES["train"])


def test_prefetching_crosses_the_epoch_boundary(tiny):
    prepared, ahead = [], threading.Event()

    def note(row):
        prepared.append(row)
        if len(prepared) > 40:
            ahead.set()
        return row

    with loader(tiny, train=True, target="index", target_transform=note) as batches:
        list(batches)
        assert ahead.wait(30)
        assert rows_of(batches) == prepared[40:80]


def test_memory_stays_flat_over_twenty_epochs(photos):
    recipe = [T.RandomResizedCrop(128), T.RandomHorizontalFlip()]
    with loader(photos, 8, train=True, transforms=recipe, repeats=4) as batches:
        peaks = [max(private_megabytes() for _ in batches) for _ in range(20)]
    assert max(peaks[10:]) - max(peaks[:10]) < 30  # keeping every batch would add 94 MB


def test_an_epochs_end_hands_back_the_holes_in_the_heap(tiny):
    """Real recipes take many epochs to leave such holes, so these are made by hand."""
    with loader(tiny, train=True, repeats=8) as batches:
        list(batches)
        blocks = [b"x" * 60_000 for _ in range(3000)]
        blocks = blocks[::50]
        with_holes = private_megabytes()
        list(batches)
        list(batches)
        assert private_megabytes() < with_holes - 100


def test_a_forked_child_exits_and_the_parent_goes_on_and_exits_in_mid_epoch(jpegs):
    result = python(SCRIPT, "fork", jpegs.path, timeout=60)
    assert (result.stdout.split(), result.stderr) == (["0", "0", "0", "23"], "")


def test_ctrl_c_ends_the_program(photos):
    command = [sys.executable, SCRIPT, "endless", photos.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            os.kill(process.pid, signal.SIGINT)
            assert process.communicate(timeout=60)[1].rstrip().endswith(b"KeyboardInterrupt")
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT
