"""Running figures, ranges for other profilers, and the options that only tune."""

import io
import pickle
import queue
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.wrappers.runtime import prefetcher, timeline
from dali_pipes.wrappers.runtime.sizing import group_size
from tests.helpers import epoch, loader, python
from tests.recipes import RECIPES


def test_stats_count_what_was_delivered_and_not_the_time_between_passes(tiny, clock):
    with loader(tiny, 16) as batches:
        stats, start = batches.stats, time.perf_counter()
        assert not any(stats.to_dict().values())
        for _ in range(2):
            for _ in batches:
                clock(0.01)
            clock(0.1)
        assert (stats.batches, stats.samples) == (6, 80)
        assert stats.seconds - stats.wait_seconds >= 0.06
        assert stats.seconds <= time.perf_counter() - start - 0.2
        assert stats.to_dict()["wait_fraction"] == stats.wait_seconds / stats.seconds > 0
        assert str(pickle.loads(pickle.dumps(batches)).stats).startswith("6 batches")
        stats.reset()
        next(iter(batches))
        assert batches.stats.samples == 16


def test_torch_profiler_sees_the_ranges(jpegs):
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=every_thread) as profiler:
        epoch(jpegs)
    counts = {event.key: event.count for event in profiler.key_averages()}
    assert counts["dali-pipes: waiting for data"] == 3
    assert {"dali-pipes: reading", "dali-pipes: hand-over"} <= set(counts)


def test_a_torch_without_its_private_profiler_flag_still_loads(jpegs, monkeypatch):
    monkeypatch.setattr(timeline, "torch_profiler", object())
    assert sum(len(labels) for _, labels in epoch(jpegs)) == len(jpegs)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_nvtx_tool_sees_the_ranges(jpegs, tmp_path, monkeypatch):
    source, tool = Path(__file__).parent / "scripts/nvtx_tool.c", tmp_path / "tool.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tool], check=True)
    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(tool))
    script = f"import dali_pipes as dp; list(dp.Loader({str(jpegs.path)!r}, 8, device='cpu'))"
    pushed = python("-c", script).stdout.splitlines()
    assert pushed.count("dali-pipes: waiting for data") == 3
    assert {"dali-pipes: reading", "dali-pipes: hand-over"} <= set(pushed)


@given(st.integers(1, 50), st.integers(1, 3), st.integers(1, 5), st.booleans())
def test_tiny_batches_made_in_groups_equal_those_made_singly(tiny, size, threads, prefetch, last):
    recipe = [T.Views([], RECIPES["shift"])]
    options = {"train": True, "repeats": 3, "transforms": recipe, "channels_last": last}
    options |= {"target": ("label", "index"), "num_threads": threads, "prefetch": prefetch}
    # A target_transform must see its errors at the right batch, and so turns grouping off.
    singly = epoch(tiny, size, target_transform=lambda target: target, **options)
    torch.testing.assert_close(epoch(tiny, size, **options), singly, rtol=0, atol=0)


def test_a_grouped_batch_is_saved_without_its_neighbours(tiny):
    with loader(tiny, 4) as batches:
        assert group_size(batches.frozen_config, batches.compiled_recipe.pipeline) > 1
        images, _ = next(iter(batches))
    saved = io.BytesIO()
    torch.save(images, saved)
    assert saved.tell() < 2 * images.nbytes


@pytest.mark.parametrize("prefetch", [1, 5])
def test_prefetch_sets_how_far_the_loader_works_ahead(tiny, monkeypatch, prefetch):
    made, taken, stalled = [], threading.Event(), threading.Event()

    class Watched(queue.SimpleQueue):
        """Tells when the loader's thread has no room left, after one batch has been taken."""

        def get(self):
            if threading.current_thread().name == "dali-pipes" and made:
                taken.wait()
                if self.empty():
                    stalled.set()
            return super().get()

    monkeypatch.setattr(prefetcher, "SimpleQueue", Watched)
    with loader(
        tiny, 1, prefetch=prefetch, target_transform=lambda x: made.append(x) or x
    ) as batches:
        next(iter(batches))
        taken.set()
        stalled.wait()
        assert len(made) == 1 + prefetch


def test_the_hardware_decoders_share_reaches_the_gpu_graph_only(jpegs):
    graphs = (dp.explain(loader(jpegs, hw_decoder_load=0.9), device) for device in ("cpu", "cuda"))
    assert ["hw_decoder_load=0.9" in str(graph) for graph in graphs] == [False, True]
    for name, value in (("hw_decoder_load", 2), ("hw_decoder_load", "all"), ("prefetch", 0)):
        with pytest.raises(dp.DaliPipesError, match=f"{name} is {value!r}"):
            loader(jpegs, **{name: value})
