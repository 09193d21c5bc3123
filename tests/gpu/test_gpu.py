import pytest
import torch

import dali_pipes as dp
from dali_pipes.cli import generated
from tests.helpers import epoch, loader, samples_of
from tests.recipes import JOINT, MIXING, RECIPES

pytestmark = pytest.mark.gpu


def pairs(cpu, gpu):
    if isinstance(cpu, torch.Tensor):
        assert gpu.is_cuda
        assert (gpu.shape, gpu.dtype) == (cpu.shape, cpu.dtype)
        yield cpu.double(), gpu.cpu().double()
    else:
        for one, other in zip(cpu, gpu, strict=True):
            yield from pairs(one, other)


@pytest.mark.parametrize("name", RECIPES | MIXING)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_gpu_gives_what_the_cpu_gives(photos, tiny, name, mode):
    options = {"train": True, "transforms": (RECIPES | MIXING)[name], "mode": mode}
    for store in (photos, tiny):
        cpu, gpu = (epoch(store, 5, device=device, **options) for device in ("cpu", "cuda"))
        for one, other in pairs(cpu, gpu):
            assert (one - other).abs().mean() < 2 / 255 / 0.25  # two levels, once normalized


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_output_types(tiny, dtype, channels_last):
    options = {"dtype": dtype, "channels_last": channels_last}
    cpu, gpu = (epoch(tiny, device=device, **options)[0][0] for device in ("cpu", "cuda"))
    torch.testing.assert_close(gpu.cpu(), cpu, check_stride=True)


def test_batches_stay_unchanged_under_a_busy_stream(photos):
    options = {"transforms": RECIPES["train"], "repeats": 8, "device": "cuda"}
    expected = [images.cpu() for images, _ in epoch(photos, 4, **options)]
    kept, copies = [], []
    with torch.cuda.stream(torch.cuda.Stream()), loader(photos, 4, **options) as batches:
        for step, (images, _) in enumerate(batches):
            torch.cuda._sleep(20_000_000)  # the copy runs long after `images` has been dropped
            copies.append(images.clone())
            kept += [images] * (step % 2)
    torch.cuda.synchronize()
    torch.testing.assert_close(copies, expected, check_device=False)
    torch.testing.assert_close(kept, expected[1::2], check_device=False)


@pytest.mark.parametrize("name", JOINT)
def test_targets_on_the_gpu(scenes, name):
    options = {"transforms": JOINT[name], "target_keys": "all"}
    cpu, gpu = (samples_of(scenes, device=device, **options) for device in ("cpu", "cuda"))
    for (_, (objects, mask)), (_, (on_gpu, gpu_mask)) in zip(cpu, gpu, strict=True):
        for one, other in pairs([mask, objects.pop("masks")], [gpu_mask, on_gpu.pop("masks")]):
            assert (one != other).sum() <= 0.02 * one.numel()
        torch.testing.assert_close(on_gpu, objects, check_device=False)


@pytest.mark.parametrize("codec", ["jpeg", "vp9"])
def test_video_on_the_gpu(tmp_path, codec):
    generated.videos(tmp_path, 2, 2)
    store = dp.convert("video-folder", tmp_path, codec=codec)
    options = {"train": True, "frame_stride": 2, "transforms": RECIPES["train"][:2]}
    for one, other in pairs(
        *(epoch(store, device=device, **options) for device in ("cpu", "cuda"))
    ):
        assert (one - other).abs().mean() < 3 / 255
