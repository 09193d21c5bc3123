"""A GPU loader checks itself, and steps down from a path that fails. Faults are injected.

Without a GPU, the same paths are rehearsed on the CPU.
"""

import itertools
import pickle

import pytest
import torch
from nvidia.dali import fn, types

import dali_pipes as dp
from dali_pipes import cuda_libraries
from dali_pipes import transforms as T
from dali_pipes.graph.backends.gpu import GpuBackend
from dali_pipes.graph.decoding import MaskDecoder, _EncodedDecoder
from dali_pipes.graph.programs.steps import Code
from dali_pipes.graph.runner import Runner
from dali_pipes.wrappers.runtime import devices, kernel
from dali_pipes.wrappers.runtime.collator import Collator
from tests.helpers import epoch, loader, rows_of, said
from tests.recipes import JOINT, MIXING, RECIPES
from tests.rehearsal import gpu_or_rehearsal, rehearse

HEAVY = [T.RandomResizedCrop(40), T.ColorJitter(0.3, 0.3), T.RandomInvert(0.1)]
OPTIONS = {"train": True, "target": "index", "dtype": torch.uint8}
ILLEGAL = "CUDA error: an illegal memory access was encountered"
DALI_IS_FULL = "Can't allocate 6442450944 bytes on device 0."


@pytest.fixture
def run(photos, monkeypatch):
    """Loads two epochs on a GPU and holds them to the CPU's. Gives the stats and the warnings."""
    with loader(photos, 4, transforms=HEAVY, **OPTIONS) as on_cpu:
        expected = [*on_cpu, *on_cpu]
    device = gpu_or_rehearsal(monkeypatch)

    def run(**options):
        with loader(photos, 4, transforms=HEAVY, device=device, **OPTIONS, **options) as made:
            found, warnings = said(lambda: [*made, *made])
        assert rows_of(found) == rows_of(expected)
        for (images, _), (reference, _) in zip(found, expected, strict=True):
            assert images.device.type == device
            assert (images.cpu().float() - reference).abs().mean() < 2
        assert made.stats.samples == 2 * len(photos)
        return made.stats, warnings.splitlines()

    return run


def fail(monkeypatch, owner, name, message, calls):
    """Make the calls with these numbers raise."""
    original, counter = getattr(owner, name), itertools.count()

    def failing(*arguments):
        if next(counter) in calls:
            raise RuntimeError(message)
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)


def spoil_decoder(monkeypatch, regions_only, kind=_EncodedDecoder):
    """Make the GPU's graphs decode to the wrong pixels."""
    emit = kind.emit

    def spoiled(decoder, builder, region, *more):
        pixels = emit(decoder, builder, region, *more)
        is_gpus = isinstance(builder.reading.decoder.backend, GpuBackend)
        if is_gpus and (region is not None or not regions_only):
            return pixels ^ types.Constant(64, types.UINT8)
        return pixels

    monkeypatch.setattr(kind, "emit", spoiled)


def test_a_healthy_gpu_keeps_its_path_and_says_nothing(run):
    stats, warnings = run()
    assert (stats.path, stats.step_downs, warnings) == ("kernel", (), [])
    assert "on the path 'kernel'" in repr(stats)


@pytest.mark.parametrize("call", [0, 1, 2, 3, 5])
def test_a_kernel_that_raises_on_any_batch_loses_and_repeats_no_sample(run, monkeypatch, call):
    fail(monkeypatch, kernel, "run_programs", "CUDA reports CUDA_ERROR_INVALID_IMAGE", {call})
    stats, (warning,) = run()
    assert (stats.path, stats.step_downs) == ("operators", (warning,))
    assert "The cause: CUDA reports CUDA_ERROR_INVALID_IMAGE. The cost: DALI's op" in warning


@pytest.mark.parametrize("fault", ["one step", "one sample", "a few rows"])
def test_a_kernel_that_is_slightly_wrong_is_noticed(run, monkeypatch, fault):
    def wrong(images, programs, form, right=kernel.run_programs):
        if fault == "one step":
            programs = programs._replace(table=programs.table.copy())
            programs.codes[programs.codes == Code.CONTRAST] = Code.IDENTITY
        result = right(images, programs, form)
        if fault == "one sample":
            result[2] ^= 4
        if fault == "a few rows":
            result[:, :, -1] = 0
        return result

    monkeypatch.setattr(kernel, "run_programs", wrong)
    stats, (warning,) = run()
    assert stats.path == "operators"
    assert "the kernel's result for class" in warning


@pytest.mark.parametrize(
    ("regions_only", "options", "paths"),
    [
        (True, {}, ["operators", "whole-images"]),
        (False, {}, ["operators", "whole-images", "cpu"]),
        (False, {"region_decoding": False}, ["operators", "cpu"]),
    ],
)
def test_a_decoder_that_differs_is_left_step_by_step(
    run, monkeypatch, regions_only, options, paths
):
    spoil_decoder(monkeypatch, regions_only)
    stats, warnings = run(**options)
    assert stats.path == paths[-1]
    for warning, path in zip(warnings, paths, strict=True):
        assert f"to {path!r}. The cause: class" in warning
        assert "differs from the CPU's result" in warning


@pytest.mark.parametrize("where", ["__init__", "submit", "collect"])
def test_dali_may_fail_at_any_point(run, monkeypatch, where):
    fail(monkeypatch, Runner, where, "nvJPEG status 8", {0, 1})
    stats, warnings = run()
    assert (stats.path, len(warnings)) == ("whole-images", 2)


def test_where_even_the_cpu_fails_its_error_is_raised(run, monkeypatch):
    fail(monkeypatch, Runner, "collect", "always", range(99))
    with pytest.raises(RuntimeError, match="always"):
        run()


def test_a_light_recipe_starts_at_the_operators_and_wrong_masks_are_noticed(scenes, monkeypatch):
    options = {"transforms": JOINT["shortest"], "target": "mask"}
    expected = epoch(scenes, **options)
    made = loader(scenes, device=gpu_or_rehearsal(monkeypatch), **options)
    assert made.stats.path == "operators"
    spoil_decoder(monkeypatch, regions_only=False, kind=MaskDecoder)
    found, warnings = said(list, made)
    assert made.stats.path == "cpu"
    assert "of its mask has other ids" in warnings
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize("recipe", [MIXING["mix"], [T.Resize(20), T.PadToBatch()]])
def test_samples_that_depend_on_a_large_batch_pass_the_check(jpegs, monkeypatch, recipe):
    device = gpu_or_rehearsal(monkeypatch)
    assert said(epoch, jpegs, 23, transforms=recipe, device=device)[1] == ""


def test_out_of_memory_empties_torchs_cache_once_and_is_then_reported_as_that(run, monkeypatch):
    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    with pytest.MonkeyPatch.context() as once:
        fail(once, Runner, "collect", DALI_IS_FULL, {1})
        stats, (warning,) = run()
    assert (stats.path, stats.step_downs, emptied) == ("kernel", (), [True])
    assert "ran out of GPU memory" in warning
    fail(monkeypatch, Runner, "collect", DALI_IS_FULL, range(99))
    with pytest.raises(
        torch.OutOfMemoryError, match=r"^CUDA out of memory\. .*batch_size"
    ) as error:
        run()
    assert isinstance(error.value, dp.DaliPipesError)
    assert DALI_IS_FULL in str(error.value)
    assert "region_decoding" not in str(error.value)


@pytest.mark.parametrize(
    ("path", "lower"),
    [("kernel", "operators"), ("operators", "whole-images"), ("whole-images", "cpu")],
)
def test_an_illegal_access_names_the_setting_that_starts_lower(run, monkeypatch, path, lower):
    monkeypatch.setenv("DALI_PIPES_GPU_PATH", path)
    fail(monkeypatch, Runner, "collect", ILLEGAL, {0})
    with pytest.raises(dp.DaliPipesError, match=f"restart with DALI_PIPES_GPU_PATH={lower}"):
        run()
    monkeypatch.setenv("DALI_PIPES_GPU_PATH", lower)
    stats, warnings = run()
    assert (stats.path, warnings) == (lower, [])


def test_an_illegal_access_is_logged_wherever_the_thread_meets_it(run, monkeypatch, caplog):
    """DALI runs ahead, so its fault may surface in the collator. Closing it may then abort."""
    logged_before_closing, close = [], Runner.close

    def closing(runner):
        logged_before_closing.append("DALI_PIPES_GPU_PATH=operators" in caplog.text)
        close(runner)

    monkeypatch.setattr(Runner, "close", closing)
    fail(monkeypatch, Collator, "batches", ILLEGAL, {1})
    with pytest.raises(dp.DaliPipesError, match=f"DALI_PIPES_GPU_PATH=operators.\n{ILLEGAL}"):
        run()
    assert logged_before_closing == [True]


def test_a_mistyped_path_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("DALI_PIPES_GPU_PATH", "kernels")
    with pytest.raises(dp.OptionError, match="DALI_PIPES_GPU_PATH is 'kernels'; use one of"):
        loader(tiny)


def test_a_users_own_error_is_no_reason_to_step_down(tiny, monkeypatch):
    device = gpu_or_rehearsal(monkeypatch)
    for option in ("target_transform", "batch_transform"):
        made = loader(tiny, transforms=T.RandAugment(), device=device, **{option: lambda x: 1 / 0})
        with pytest.raises(ZeroDivisionError):
            list(made)
        assert made.stats.path == "kernel"


def test_a_lower_path_holds_for_new_recipes_copies_and_checkpoints(photos, monkeypatch):
    options = {"transforms": RECIPES["randaugment"], **OPTIONS}
    rows = rows_of(epoch(photos, 4, **options))
    made = loader(photos, 4, device=gpu_or_rehearsal(monkeypatch), **options)
    fail(monkeypatch, kernel, "run_programs", "no", range(1, 99))
    first_two, warnings = said(list, itertools.islice(made, 2))
    assert warnings.count("steps down") == 1
    made.set_transforms(RECIPES["jitter"])
    made.stats.reset()
    copy = pickle.loads(pickle.dumps(made))
    copy.load_state_dict(made.state_dict())
    rest, warnings = said(list, copy)
    assert (rows_of(first_two + rest), copy.stats.path, warnings) == (rows, "operators", "")


def test_the_profiler_times_the_kernel_or_follows_a_step_down(photos, monkeypatch):
    made = loader(photos, 4, transforms=RECIPES["views"], device=gpu_or_rehearsal(monkeypatch))
    stages = {stage.name: stage for stage in dp.profile(made, batches=1).stages}
    assert stages["view 2: AugMix + Normalize"].ms_per_batch > 0
    fail(monkeypatch, kernel, "run_programs", "no", range(999))
    report, _ = said(dp.profile, made, batches=1)
    assert "view 2: AugMix" in [stage.name for stage in report.stages]


class DalisOwnRandomness(T.Custom):
    def apply(self, images, inputs):
        return fn.brightness(images, brightness=fn.random.uniform(range=[0.0, 2.0]))


def test_a_recipe_that_no_cpu_can_repeat_runs_unchecked_and_says_so(tiny, monkeypatch):
    made = loader(tiny, transforms=DalisOwnRandomness(), device=gpu_or_rehearsal(monkeypatch))
    _, warnings = said(list, made)
    assert (made.stats.step_downs, "differs from run to run" in warnings) == ((), True)


def test_a_transform_that_only_a_gpu_has_runs_unchecked_and_says_so(tiny, monkeypatch):
    class OnlyOnce(T.Custom):
        calls = itertools.count()

        def apply(self, images, inputs):
            return fn.flip(images) if next(self.calls) < 2 else fn.no_such_operator(images)

    rehearse(monkeypatch)  # which defines two pipelines, before the check defines its own
    _, warnings = said(epoch, tiny, transforms=OnlyOnce(), num_threads=2)
    assert "unchecked, as the CPU cannot make it" in warnings
    assert "steps down" not in warnings


@pytest.mark.parametrize("missing", [[], ["libnppig.so.12"]])
def test_elastic_asks_for_npp_before_the_first_batch(tiny, monkeypatch, missing):
    _, npp, _ = cuda_libraries.libraries(12)
    monkeypatch.setattr(cuda_libraries, "missing_files", lambda: {npp: missing})
    monkeypatch.setattr(devices, "checked_device", torch.device)
    assert loader(tiny, transforms=T.RandAugment(), device="cuda").stats.path == "kernel"
    if missing:
        with pytest.raises(dp.OptionError, match=r"libnppig.*pip install nvidia-npp-cu12"):
            loader(tiny, transforms=T.ElasticTransform(), device="cuda")
    else:
        assert (
            loader(tiny, transforms=T.ElasticTransform(), device="cuda").stats.path == "operators"
        )
