"""`kernel.cu` itself: on the host, under the sanitizers, and through NVRTC and its bindings."""

import ctypes
import functools
import os
import re
import subprocess

import numpy as np
import pytest
import torch

from dali_pipes.graph.programs import cuda, launches, steps
from dali_pipes.graph.programs.steps import Code
from dali_pipes.ir import ops
from dali_pipes.wrappers.runtime import kernel
from tests.helpers import REPO, python
from tests.kernel import host, oracle

needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="needs torch's NVRTC")


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    monkeypatch.setattr(kernel, "launcher", functools.partial(host.launcher, threads=3))


def test_python_and_the_kernel_agree_on_the_codes_and_the_argument():
    listed = re.search(r"enum Code \{(.*?)\}", host.KERNEL.read_text(), re.S)[1]
    assert list(enumerate(re.findall(r"\w+", listed))) == [(code, code.name) for code in Code]
    assert host.library().argument_size() == ctypes.sizeof(launches.Launch)


@pytest.mark.parametrize("values", [1, 2**20 - 1, 2**20, 3 * 2**20 + 1])
def test_the_noise_is_long_enough_for_the_last_start_that_a_transform_draws(values):
    """The kernel checks no index into it."""
    assert steps.noise_length(values) >= ops.NOISE_STARTS - 1 + values


def test_the_cases_have_every_code():
    used = [programs.codes.ravel() for _, _, programs, _ in oracle.cases(oracle.SHAPES[0])]
    assert set(np.concatenate(used)) == set(Code)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", oracle.SHAPES, ids=str)
def test_programs_give_what_pillow_torchvision_and_timm_give(shape, channels_last):
    for name, images, programs, tolerance in oracle.cases(shape, seed=channels_last):
        before = images.clone()
        form = oracle.form_of(programs, shape[2], channels_last)
        output = kernel.run_programs(images, programs, form)
        assert oracle.largest_gap(output, images, programs, channels_last) <= tolerance, name
        assert torch.equal(images, before)


def test_a_batch_of_64_fills_an_h100_in_three_launches():
    """It has 132 multiprocessors, each of which holds at most 2,048 threads."""
    random, shape = np.random.default_rng(0), (224, 224, 3)
    two_of_any = random.choice(oracle.EXACT, (64, 2))
    codes = np.hstack([two_of_any, np.tile([Code.NORMALIZE, Code.ERASE_WITH_NOISE], (64, 1))])
    programs = oracle.random_programs(codes, shape, random)
    images = torch.zeros(64, *shape, dtype=torch.uint8)
    batch = kernel.packed(images, programs, oracle.form_of(programs, 3))
    assert len(batch.launches) == 3
    assert min(launch.blocks for launch in batch.launches) * launches.THREADS > 132 * 2048


@pytest.mark.parametrize(
    "images",
    [torch.zeros(28, 3, 3, 3), torch.zeros(28, 3, 3, 4).byte(), torch.zeros(29, 3, 3, 3).byte()],
)
def test_images_that_do_not_fit_the_programs_are_refused(images):
    _, _, programs, _ = next(oracle.cases((3, 3, 3)))
    with pytest.raises(RuntimeError, match="needs 28 uint8 images of one or three channels"):
        kernel.run_programs(images, programs, oracle.form_of(programs, 3))


def replayed(tmp_path, sanitizer, shapes, source=None):
    """The sanitizer's report, and whether the outputs are those of the plain build."""
    changed = tmp_path / "kernel.cu"
    changed.write_text(source or host.KERNEL.read_text())
    flags = "-O1", "-g", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"
    program = host.build("replay.cpp", tmp_path / "replay", *flags, kernel=changed)
    recordings, outputs = [], []
    for shape in shapes:
        for _, images, programs, _ in oracle.cases(shape):
            form = oracle.form_of(programs, shape[2])
            recordings.append(host.recording(kernel.packed(images, programs, form)))
            outputs.append(kernel.run_programs(images, programs, form).numpy().tobytes())
    options = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
    # Older sanitizers cannot start under the wide address randomization of newer kernels.
    ended = subprocess.run(
        ["setarch", "--addr-no-randomize", program],
        input=b"".join(recordings),
        capture_output=True,
        env=os.environ | options,
    )
    return ended.stderr.decode(), ended.stdout == b"".join(outputs)


@pytest.mark.parametrize("sanitizer", ["address,undefined,float-cast-overflow", "thread"])
def test_the_sanitizers_find_nothing(tmp_path, sanitizer):
    assert replayed(tmp_path, sanitizer, oracle.SHAPES) == ("", True)


@pytest.mark.parametrize(
    ("sanitizer", "right", "wrong", "report"),
    [
        ("thread", "counts[i] = 0;\n    __syncthreads();", "counts[i] = 0;", "data race"),
        (
            "thread",
            "atomicAdd(&launch.target_histograms[histogram_offset + i], counts[i])",
            "launch.target_histograms[histogram_offset + i] += counts[i]",
            "data race",
        ),
        (
            "address",
            "y < 0 || x < 0 || y >= launch.height",
            "y >= launch.height",
            "buffer-overflow",
        ),
    ],
)
def test_the_sanitizers_find_a_planted_fault(tmp_path, sanitizer, right, wrong, report):
    source = host.KERNEL.read_text()
    assert source.count(right) == 1
    assert report in replayed(tmp_path, sanitizer, [(47, 53, 1)], source.replace(right, wrong))[0]


@needs_nvrtc
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_nvrtc_compiles_it(architecture):
    binary = cuda.compiled(f"sm_{architecture}")
    assert binary.startswith(b"\x7fELF")
    assert b"run_programs" in binary


@needs_nvrtc
def test_nvrtc_says_why_it_cannot_compile():
    with pytest.raises(RuntimeError, match=r"cannot compile for sm_1 .*gpu-architecture"):
        cuda.compiled("sm_1")


@needs_nvrtc
def test_a_binary_is_compiled_once_unless_its_cache_is_damaged_or_unwritable(cache, monkeypatch):
    calls = []
    monkeypatch.setattr(cuda, "compiled", lambda name: calls.append(name) or name.encode() * 9)
    found = [cuda.cached_binary(name) for name in ("sm_90", "sm_90", "sm_80")]
    assert (found, calls) == ([b"sm_90" * 9] * 2 + [b"sm_80" * 9], ["sm_90", "sm_80"])
    (path,) = cache.glob("kernels/sm_90*")
    path.write_bytes(path.read_bytes()[:-1])
    assert [cuda.cached_binary("sm_90") for _ in range(2)] == found[:2]
    assert len(calls) == 3
    monkeypatch.setenv("DALI_PIPES_CACHE", str(path))  # a file, in which no folder can be made
    assert cuda.cached_binary("sm_90") == found[0]


THROUGH_THE_BINDINGS = """
import sys
import pytest
from dali_pipes.graph.programs.cuda import CudaKernel
from dali_pipes.wrappers.runtime import kernel
from tests.kernel import oracle

loaded = CudaKernel("sm_90")
kernel.launcher = lambda device: lambda launch: loaded(launch, 0x7F0000001234)
_, images, programs, _ = next(oracle.cases((9, 40, 3)))
form = oracle.form_of(programs, 3)
print(oracle.largest_gap(kernel.run_programs(images, programs, form), images, programs))
with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
    loaded(kernel.packed(images, programs, form).launches[0], 0)
print("nvidia.dali" in sys.modules)
"""


@needs_nvrtc
@pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver is at hand")
def test_the_bindings_hand_the_driver_the_binary_the_grid_the_stream_and_the_argument(tmp_path):
    flags = "-O1", "-shared", "-fPIC", "-DSTREAM=0x7F0000001234"
    host.build("driver.cpp", tmp_path / "libcuda.so.1", *flags)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(REPO)}
    assert python("-c", THROUGH_THE_BINDINGS, env=env).stdout.split() == ["0.0", "False"]
