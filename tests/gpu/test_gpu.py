"""Everything on the GPU against the CPU.

With DALI_PIPES_TEST_DEVICE=cpu they are a rehearsal, in which the CPU takes a GPU's paths.
"""

import gc
import io

import numpy as np
import pytest
import torch
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.errors import STEP_DOWN
from dali_pipes.tools import generated
from dali_pipes.tools.bench.contenders import our_recipe
from dali_pipes.tools.bench.workloads import WORKLOADS
from dali_pipes.tools.doctor.machine import complaint
from dali_pipes.tools.profiling.usage import gpu_megabytes, private_megabytes
from tests import clips, native
from tests.helpers import DEVICE, epoch, images_of, loader, noise, python, said, samples_of
from tests.parity import CASES
from tests.recipes import FOLLOWING, JOINT, MIXING, RECIPES
from tests.rehearsal import gpu_or_rehearsal

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings(f"error:{STEP_DOWN}")]
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="has no meaning on the CPU")


@pytest.fixture(autouse=True)
def no_decoder_warns(capfd):
    yield
    assert complaint("".join(capfd.readouterr())) is None


def on_both(load, store, *arguments, **options):
    """What `load` gives on the CPU, and on the GPU with all that is not named at its default."""
    on_cpu = load(store, *arguments, **options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        return on_cpu, load(store, *arguments, device=gpu_or_rehearsal(monkeypatch), **options)


def pairs(cpu, gpu):
    if isinstance(cpu, torch.Tensor):
        assert gpu.device.type == DEVICE
        assert (gpu.shape, gpu.dtype) == (cpu.shape, cpu.dtype)
        yield cpu.double(), gpu.cpu().double()
    else:
        for one, other in zip(cpu, gpu, strict=True):
            yield from pairs(one, other)


def assert_alike(store, levels, batch_size=8, **options):
    """`levels` bounds each batch's mean difference, on the 0..255 scale before any Normalize."""
    _, std = loader(store, **options).compiled_recipe.pipeline.normalization(0)
    for one, other in pairs(*on_both(epoch, store, batch_size, **options)):
        assert (one - other).abs().mean() * std.mean() < levels / 255


@pytest.mark.parametrize("name", RECIPES | MIXING)
def test_the_gpu_gives_what_the_cpu_gives_with_the_defaults(photos, name):
    """Regions, the kernel, all threads, and a batch of 128 with a short one after it."""
    assert_alike(photos, 2, None, train=True, transforms=(RECIPES | MIXING)[name], repeats=11)


@pytest.mark.parametrize("name", RECIPES | MIXING)
@pytest.mark.parametrize(("path", "mode"), [("kernel", "L"), ("whole-images", "RGB")])
def test_gray_images_arrays_and_the_lowest_path(photos, tiny, monkeypatch, name, path, mode):
    monkeypatch.setenv("DALI_PIPES_GPU_PATH", path)
    for store in (photos, tiny):
        assert_alike(store, 2, 6, train=True, transforms=(RECIPES | MIXING)[name], mode=mode)


@pytest.mark.parametrize("path", ["kernel", "operators", "cpu"])
@pytest.mark.parametrize("workload", ["timm", "simclr", "augmix-3-views"])
def test_heavy_recipes_at_their_real_size_on_each_path(photos, monkeypatch, workload, path):
    monkeypatch.setenv("DALI_PIPES_GPU_PATH", path)
    options = {"train": True, "transforms": our_recipe(WORKLOADS[workload])}
    assert_alike(photos, 2, 64, repeats=1 if DEVICE == "cpu" else 6, **options)


def jpeg_of(kind, seed):
    """Smooth colours under sharp detail in brightness, so a shift by one pixel would show."""
    colours = np.asarray(Image.fromarray(noise(4, 5, seed=seed)).resize((160, 128), 3))
    image = Image.fromarray(colours // 2 + noise(128, 160, 1, seed)[..., None] // 2)
    options = {"subsampling": kind if kind in ("4:4:4", "4:2:2") else "4:2:0"}
    file = io.BytesIO()
    image.convert({"cmyk": "CMYK", "gray": "L"}.get(kind, "RGB")).save(
        file, "JPEG", quality=90, progressive=kind == "progressive", **options
    )
    data = bytearray(file.getvalue())
    if kind == "4:1:1":  # which Pillow cannot write, but which has as many blocks as 4:2:0
        data[data.index(b"\xff\xc0") + 11] = 0x41
    return bytes(data)


@pytest.mark.parametrize("region_decoding", [True, False])
@pytest.mark.parametrize(
    "kind", ["4:4:4", "4:2:2", "4:2:0", "4:1:1", "progressive", "cmyk", "gray"]
)
def test_every_kind_of_jpeg_in_odd_regions(kind, region_decoding):
    store = dp.convert([(jpeg_of(kind, seed), 0) for seed in range(4)])
    assert dp.Dataset(store, load_bytes=True)[0][0] == jpeg_of(kind, 0)
    options = {"train": True, "repeats": 8, "region_decoding": region_decoding}
    for size in ((1, 97), (33, 1), (61, 47), (127, 159)):
        assert_alike(store, 2, 16, transforms=[T.RandomCrop(size)], **options)


@pytest.mark.parametrize("width", [28, 86, 176, 260])
@pytest.mark.parametrize("path", ["kernel", "operators"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_pasting_where_a_row_ends_just_past_a_block_of_256(monkeypatch, width, mode, path):
    """At such widths DALI's `multi_paste` reads out of bounds."""
    monkeypatch.setenv("DALI_PIPES_GPU_PATH", path)
    store = dp.convert([(noise(70, width, seed=row), row % 2) for row in range(8)])
    recipe = [CASES["Policies: sharpness"].ours, T.CutMix(), T.RandomErasing(1, value="random")]
    assert_alike(store, 0.5, train=True, transforms=recipe, mode=mode)


@pytest.mark.parametrize(("share", "levels"), [(0, 0), (None, 2)])
def test_batches_of_256_and_of_96_hold_the_same_pixels(photos, share, levels):
    """The hardware decoder takes each batch's first samples, and rounds in its own way."""
    options = {"transforms": RECIPES["train"][:2], "repeats": 64, "dtype": torch.uint8}
    one, other = (
        torch.cat([x for x, _ in epoch(photos, n, device=DEVICE, hw_decoder_load=share, **options)])
        for n in (256, 96)
    )
    assert (one.float() - other).abs().mean((1, 2, 3)).max() <= levels


@pytest.mark.parametrize("encoding", ["auto", "raw"])
def test_lossless_images_are_exact(encoding):
    store = dp.convert([(noise(70, 80 + i, seed=i), 0) for i in range(3)], encoding=encoding)
    assert_alike(store, 1e-3, train=True, transforms=[T.RandomCrop(60), T.RandomHorizontalFlip()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_output_types(tiny, dtype, channels_last):
    options = {"dtype": dtype, "channels_last": channels_last}
    cpu, gpu = (batches[0][0] for batches in on_both(epoch, tiny, **options))
    torch.testing.assert_close(gpu.cpu(), cpu, check_stride=True)


@pytest.mark.parametrize("name", JOINT)
def test_targets_on_the_gpu(scenes, name):
    if name == "bend" and DEVICE == "cuda":
        pytest.importorskip("nvidia.npp", reason="ElasticTransform needs the extra 'elastic'")
    options = {"transforms": JOINT[name], "target_keys": "all"}
    cpu, gpu = on_both(samples_of, scenes, **options)
    for (_, (objects, mask)), (_, (on_gpu, gpu_mask)) in zip(cpu, gpu, strict=True):
        for one, other in pairs([mask, objects.pop("masks")], [gpu_mask, on_gpu.pop("masks")]):
            assert (one != other).sum() <= 0.02 * one.numel()
        torch.testing.assert_close(on_gpu, objects, check_device=False)


@pytest.mark.parametrize("codec", ["jpeg", "vp9", "source", "h264"])
def test_video_on_the_gpu(tmp_path, codec):
    generated.videos(tmp_path, 2, 2)
    store = dp.convert("video-folder", tmp_path, codec=codec)
    options = {"frame_stride": 2, "transforms": RECIPES["train"][:2], "target": ("audio", "label")}
    assert_alike(store, 3, train=True, **options)


@pytest.mark.parametrize("name", clips.FORMS)
def test_a_videos_own_packets_on_the_gpu(forms, name):
    """Neighbouring frames differ by more than the tolerance. A fallback to PyAV fails the test."""
    row = forms.filenames(basename=True).index(name)
    video = clips.read_video(forms.filename(row, absolute=True)).float()
    options = {"frames_per_clip": 3, "frame_stride": 7, "step_between_clips": 1, "indices": [row]}
    for decoder, tolerance in [("cpu", 0), ("auto", 4)]:
        found, warnings = said(images_of, forms, device=DEVICE, video_decoder=decoder, **options)
        assert not warnings
        assert len(found) == len(video) - 14
        for start, clip in enumerate(found):
            apart = (clip.cpu() - video[start : start + 15 : 7]).abs().mean((1, 2, 3))
            assert apart.max() <= tolerance < (video[start + 1] - video[start]).abs().mean()


def test_segments_of_many_codecs_in_one_batch_on_the_gpu(forms):
    assert_alike(forms, 3, train=True, segments=4, transforms=RECIPES["train"][:2])


def test_vp9_that_is_too_small_for_the_gpus_decoder(tmp_path):
    clips.write_video(tmp_path / "a/v.mp4", clips.numbered(20))
    assert_alike(dp.convert("video-folder", tmp_path, codec="vp9"), 0.01)


def test_target_transform_sees_the_cpu_and_its_results_reach_the_device(scenes):
    def on_cpu(target):
        objects, mask = target
        return torch.tensor([not tensor.is_cuda for tensor in (mask, *map(objects.get, keys))])

    keys = ["boxes", "labels", "masks"]
    ((_, seen),) = epoch(scenes, target_keys=keys, target_transform=on_cpu, device=DEVICE)
    assert [(one.device.type, one.all().item()) for one in seen] == [(DEVICE, True)] * len(scenes)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_loader_on_the_second_gpu_leaves_the_first_alone(photos):
    code = f"""
import torch, dali_pipes as dp
recipe = [dp.transforms.RandomResizedCrop(24), dp.transforms.RandAugment()]
with dp.Loader({str(photos.path)!r}, 4, transforms=recipe, device="cuda:1") as loader:
    list(loader), dp.profile(loader, batches=2)
print(*map(torch._C._cuda_hasPrimaryContext, (0, 1)))"""
    assert python("-c", code).stdout.split() == ["False", "True"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpu_0_can_be_selected_under_another_local_rank(tiny):
    code = f"""
import os, torch, dali_pipes as dp
os.environ["LOCAL_RANK"] = "1"
print(dp.Loader({str(tiny.path)!r}).device)
torch.cuda.set_device(0), torch.zeros(1, device="cuda")
print(dp.Loader({str(tiny.path)!r}).device)"""
    assert python("-c", code).stdout.split() == ["cuda:1", "cuda:0"]


@needs_cuda
@pytest.mark.parametrize("way", ["graph", "compile"])
def test_cuda_graphs_are_captured_beside_a_running_loader(photos, way):
    model = torch.nn.Conv2d(3, 4, 3).cuda().requires_grad_(False)
    compiled = torch.compile(model, mode="reduce-overhead")
    with loader(photos, 4, transforms=RECIPES["timm"], repeats=50, device="cuda") as batches:
        for step, (images, _) in enumerate(batches):
            if way == "compile":
                result = compiled(images)
            else:
                if step % 10 == 0:  # often, to meet the loader's thread at work
                    static, graph = images.clone(), torch.cuda.CUDAGraph()
                    model(static)
                    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                        result = model(static)
                static.copy_(images)
                graph.replay()
            torch.testing.assert_close(result, model(images), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("recipe", ["train", "timm"])
def test_resuming_is_bit_identical(photos, recipe):
    options = {"train": True, "transforms": RECIPES[recipe], "device": DEVICE}
    with loader(photos, 4, **options) as first, loader(photos, 4, **options) as second:
        running = iter(first)
        next(running)
        second.load_state_dict(first.state_dict())
        torch.testing.assert_close(list(second), list(running), rtol=0, atol=0)


@needs_cuda
@pytest.mark.parametrize(
    ("store", "recipe"), [("photos", "train"), ("photos", "timm"), ("tiny", "shift")]
)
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
    assert [stage["kind"] for stage in report["stages"]].count("transform") == 1
    assert ("hw_decoder_load" in report["tuning"]["best"]) == (DEVICE == "cuda")
    assert (report["memory_mb"]["gpu"] is None) == (DEVICE == "cpu")


@needs_cuda
def test_the_profiler_charges_queued_gpu_work_to_the_model(tiny):
    with loader(tiny, device="cuda") as batches:
        report = dp.profile(batches, lambda batch: torch.cuda._sleep(50_000_000), batches=16)
    assert report.verdict.kind == "model"
    assert report.step_ms > 10  # launching it takes microseconds


@pytest.mark.parametrize("name", FOLLOWING)
def test_further_images_and_dense_fields(stores, name):
    options = {"train": True, "transforms": FOLLOWING[name]}
    store, target = native.rasters(stores / "rasters"), ("twin", "large", "pixel_mask", "geometry")
    assert_alike(store, 2, target=target, **options)
    both = on_both(epoch, store, target=("where", "flow"), **options)
    fields = ([targets for _, targets in batches] for batches in both)
    for one, other in pairs(*fields):  # the nearest filter may break a tie on the other side
        assert one.isclose(other, atol=1e-3, equal_nan=True).double().mean() > 0.98
    bands = np.random.default_rng(0).random((4, 30, 40, 13))
    assert_alike(dp.convert([(x, 0) for x in bands], fields={"image": "dense"}), 2, **options)
