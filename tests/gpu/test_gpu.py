"""Everything on the GPU against the CPU.

With DALI_PIPES_TEST_DEVICE=cpu they are a rehearsal, of the CPU's threads against a single one.
"""

import gc

import pytest
import torch

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.cli import generated
from dali_pipes.wrappers.profiling.usage import gpu_megabytes, private_megabytes
from tests.helpers import DEVICE, epoch, loader, noise, samples_of
from tests.recipes import JOINT, MIXING, RECIPES

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="has no meaning on the CPU")
SIDES = [{"device": "cpu"}, {"device": DEVICE, "num_threads": 1}]


def pairs(cpu, gpu):
    if isinstance(cpu, torch.Tensor):
        assert gpu.device.type == DEVICE
        assert (gpu.shape, gpu.dtype) == (cpu.shape, cpu.dtype)
        yield cpu.double(), gpu.cpu().double()
    else:
        for one, other in zip(cpu, gpu, strict=True):
            yield from pairs(one, other)


def assert_alike(store, levels, batch_size=8, **options):
    for one, other in pairs(*(epoch(store, batch_size, **side, **options) for side in SIDES)):
        assert (one - other).abs().mean() < levels / 255


@pytest.mark.parametrize("name", RECIPES | MIXING)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_gpu_gives_what_the_cpu_gives(photos, tiny, name, mode):
    options = {"train": True, "transforms": (RECIPES | MIXING)[name], "mode": mode}
    for store in (photos, tiny):
        assert_alike(store, 2 / 0.25, 5, **options)  # two levels, once normalized


@pytest.mark.parametrize("encoding", ["auto", "raw"])
def test_lossless_images_are_exact(encoding):
    store = dp.convert([(noise(70, 80 + i, seed=i), 0) for i in range(3)], encoding=encoding)
    assert_alike(store, 1e-3, train=True, transforms=[T.RandomCrop(60), T.RandomHorizontalFlip()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_output_types(tiny, dtype, channels_last):
    options = {"dtype": dtype, "channels_last": channels_last}
    cpu, gpu = (epoch(tiny, **side, **options)[0][0] for side in SIDES)
    torch.testing.assert_close(gpu.cpu(), cpu, check_stride=True)


@pytest.mark.parametrize("name", JOINT)
def test_targets_on_the_gpu(scenes, name):
    options = {"transforms": JOINT[name], "target_keys": "all"}
    cpu, gpu = (samples_of(scenes, **side, **options) for side in SIDES)
    for (_, (objects, mask)), (_, (on_gpu, gpu_mask)) in zip(cpu, gpu, strict=True):
        for one, other in pairs([mask, objects.pop("masks")], [gpu_mask, on_gpu.pop("masks")]):
            assert (one != other).sum() <= 0.02 * one.numel()
        torch.testing.assert_close(on_gpu, objects, check_device=False)


@pytest.mark.parametrize("codec", ["jpeg", "vp9"])
def test_video_on_the_gpu(tmp_path, codec):
    generated.videos(tmp_path, 2, 2)
    store = dp.convert("video-folder", tmp_path, codec=codec)
    options = {"frame_stride": 2, "transforms": RECIPES["train"][:2], "target": ("audio", "label")}
    assert_alike(store, 3, train=True, **options)


def test_resuming_is_bit_identical(photos):
    options = {"train": True, "transforms": RECIPES["train"], "device": DEVICE}
    with loader(photos, 4, **options) as first, loader(photos, 4, **options) as second:
        running = iter(first)
        next(running)
        second.load_state_dict(first.state_dict())
        torch.testing.assert_close(list(second), list(running), rtol=0, atol=0)


@needs_cuda
@pytest.mark.parametrize(("store", "recipe"), [("photos", "train"), ("tiny", "shift")])
def test_batches_stay_unchanged_under_a_busy_stream(request, store, recipe):
    store = request.getfixturevalue(store)
    options = {"transforms": RECIPES[recipe], "repeats": 8, "device": "cuda"}
    expected = [images.cpu() for images, _ in epoch(store, 4, **options)]
    kept, copies = [], []
    with torch.cuda.stream(torch.cuda.Stream()), loader(store, 4, **options) as batches:
        for step, (images, _) in enumerate(batches):
            torch.cuda._sleep(20_000_000)  # the copy runs long after `images` has been dropped
            copies.append(images.clone())
            kept += [images] * (step % 2)
    torch.cuda.synchronize()
    torch.testing.assert_close(copies, expected, check_device=False)
    torch.testing.assert_close(kept, expected[1::2], check_device=False)


def megabytes():
    return gpu_megabytes(torch.device(DEVICE)) or private_megabytes()


def training(photos):
    recipe = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    return loader(photos, 48, train=True, transforms=recipe, repeats=8, device=DEVICE)


def test_memory_is_flat_over_epochs(photos):
    with training(photos) as batches:
        peaks = [max(megabytes() for _ in batches) for _ in range(20)]
    assert max(peaks[10:]) - max(peaks[:10]) < 140  # keeping every batch would add 550 MB


@needs_cuda
def test_close_frees_the_memory(photos):
    def used(closed):
        batches = training(photos)
        running = max(megabytes() for _ in range(3) for _ in batches)
        batches.close()
        closed.append(batches)  # so that it is not the collector that frees it
        gc.collect()
        torch.cuda.empty_cache()
        return running, megabytes()

    closed = []
    _, idle = used(closed)  # the first loader also loads kernels, which stay
    for running, after in (used(closed) for _ in range(3)):
        assert running - idle > 50
        assert after - idle < (running - idle) / 4


def test_the_profiler_runs_and_tunes(photos):
    with loader(photos, 4, transforms=RECIPES["train"], device=DEVICE) as batches:
        report = dp.profile(batches, lambda batch: batch[0].sum(), batches=4, tune=True).to_dict()
    assert [stage["kind"] for stage in report["stages"]].count("transform") == 2
    assert ("hw_decoder_load" in report["tuning"]["best"]) == (DEVICE == "cuda")
    assert (report["memory_mb"]["gpu"] is None) == (DEVICE == "cpu")


@needs_cuda
def test_the_profiler_charges_queued_gpu_work_to_the_model(tiny):
    with loader(tiny, device="cuda") as batches:
        report = dp.profile(batches, lambda batch: torch.cuda._sleep(50_000_000), batches=16)
    assert report.verdict.kind == "model"
    assert report.step_ms > 10  # launching it takes microseconds
