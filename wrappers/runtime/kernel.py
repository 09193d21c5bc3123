"""Running a batch's pixel programs with the CUDA kernel, on torch's tensors. It needs no DALI."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from dali_pipes.graph.programs import steps
from dali_pipes.graph.programs.launches import Launch, Memory, ProgramForm, launches_for
from dali_pipes.graph.programs.steps import Programs


class PackedBatch(NamedTuple):
    """`tensors` are all that the launches point to, and must live until those are queued."""

    launches: list[Launch]
    output: torch.Tensor
    tensors: list[torch.Tensor]


def run_programs(images: torch.Tensor, programs: Programs, form: ProgramForm) -> torch.Tensor:
    """From `N×H×W×C` uint8 images to a new tensor. The work is queued on the current stream."""
    launch = launcher(images.device)
    batch = packed(images, programs, form)
    for arguments in batch.launches:
        launch(arguments)
    return batch.output


def packed(images: torch.Tensor, programs: Programs, form: ProgramForm) -> PackedBatch:
    """Upload the programs, allocate all buffers, and pack each launch's argument."""
    samples, height, width, channels = images.shape
    if images.dtype != torch.uint8 or channels not in (1, 3) or samples != len(programs.table):
        raise RuntimeError(
            f"The kernel needs {len(programs.table)} uint8 images of one or three channels, but "
            f"DALI gave {images.dtype} of the shape {tuple(images.shape)}."
        )
    device, images = images.device, images.contiguous()
    size = (height, width)
    shape = (*size, form.output_channels) if form.channels_last else (form.output_channels, *size)
    dtype = torch.float32 if form.gives_floats else torch.uint8
    output = torch.empty((samples, *shape), dtype=dtype, device=device)
    # The kernel checks no index into the noise, so its length follows the images that came.
    noise_length = steps.noise_length(math.prod(size) * form.most_channels)
    noise = _noise(device, noise_length if programs.has_noise else 1)
    tensors = [images, output, torch.from_numpy(programs.table).to(device), noise]

    def allocate(size: int, zeroed: bool) -> int:
        make = torch.zeros if zeroed else torch.empty
        tensors.append(make(size, dtype=torch.uint8, device=device))
        return tensors[-1].data_ptr()

    images_at, output_at, programs_at, noise_at = (tensor.data_ptr() for tensor in tensors)
    memory = Memory(images_at, output_at, programs_at, noise_at, allocate)
    return PackedBatch(list(launches_for(programs, images.shape, form, memory)), output, tensors)


@functools.cache
def launcher(device: torch.device) -> Callable[[Launch], None]:
    """Load the kernel on a GPU. What it gives queues a launch on the current stream."""
    from dali_pipes.graph.programs.cuda import CudaKernel

    major, minor = torch.cuda.get_device_capability(device)
    torch.cuda.current_stream(device).synchronize()  # which makes torch's context this thread's
    try:
        kernel = CudaKernel(f"sm_{major}{minor}")
    except RuntimeError as error:
        cuda = str(torch.version.cuda).partition(".")[0]
        raise RuntimeError(
            f"The kernel cannot be loaded ({error}); it needs the cuda-bindings that match "
            f"torch's CUDA: pip install 'cuda-bindings=={cuda}.*'"
        ) from error
    return lambda launch: kernel(launch, torch.cuda.current_stream(device).cuda_stream)


@functools.lru_cache(maxsize=4)
def _noise(device: torch.device, length: int) -> torch.Tensor:
    """It is uploaded once. The copy has ended on return, so any stream may read it."""
    return torch.from_numpy(steps.noise(length)).to(device)
