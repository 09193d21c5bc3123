"""Making batches: planning them, running them through DALI, and handing them over to torch."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from nvidia.dali import backend

from dali_pipes.graph.runner import Runner
from dali_pipes.graph.stage import Plan
from dali_pipes.graph.vp9 import ClipDecoder
from dali_pipes.ordering import Step
from dali_pipes.wrappers.handover import Handover
from dali_pipes.wrappers.recipe import Recipe
from dali_pipes.wrappers.timeline import Timeline


@dataclass(frozen=True)
class Setup:
    """How a recipe is run, which changes no batch's contents."""

    batch_size: int
    threads: int
    prefetch: int
    device: torch.device
    timeline: Timeline

    @property
    def device_id(self) -> int | None:
        return self.device.index if self.device.type == "cuda" else None

    def release(self) -> None:
        """DALI keeps a closed pipeline's GPU memory in a pool, where torch cannot use it."""
        if self.device_id is not None:
            backend.ReleaseUnusedMemory()

    def most_samples(self, recipe: Recipe) -> int:
        """The largest batch that DALI sees, where a sample is a frame or a pack."""
        if recipe.program.packed:
            return self.threads
        return self.batch_size * (recipe.clips.frames if recipe.clips else 1)


class BatchMaker:
    """Runs on the prefetching thread, and takes several groups before the first is collected."""

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        self._recipe, self._setup, self._timeline = recipe, setup, setup.timeline
        self._handover = Handover(recipe, setup.device)
        most = setup.most_samples(recipe)
        self._runner = Runner(recipe.program, most, setup.threads, setup.device_id)
        self._decoder = clip_decoder(recipe, setup)
        self.capacity = self._runner.capacity

    def submit(self, steps: Sequence[Step]) -> Plan:
        with self._timeline.span("host preparation"):
            plan = self._recipe.plan(steps, self._timeline)
        if self._decoder:
            with self._timeline.span("decoding clips"):
                decode_clips(self._decoder, plan)
        with self._timeline.span("feeding DALI"):
            self._runner.submit(plan)
        return plan

    def collect(self, steps: Sequence[Step], plan: Plan) -> list[Any]:
        with self._timeline.span("waiting for DALI"):
            outputs = self._runner.collect()
        with self._timeline.span("hand-over"):
            return self._handover.batches(steps, plan, outputs)

    def close(self) -> None:
        self._runner.close()
        if self._decoder:
            self._decoder.close()
        self._setup.release()


def clip_decoder(recipe: Recipe, setup: Setup) -> ClipDecoder | None:
    program = recipe.program
    if program.source.storage != "vp9":
        return None
    device_id = setup.device_id if program.source.clips_device(program.backend) == "gpu" else None
    return ClipDecoder(program.store, setup.batch_size, setup.threads, device_id)


def decode_clips(decoder: ClipDecoder, plan: Plan) -> None:
    """Put the clips' frames into the plan as its images, on the device where they are."""
    clips = decoder.decode(plan)
    frames = [frame for i in range(len(clips)) for frame in torch.from_dlpack(clips[i])]
    plan.feeds["images"] = frames if frames[0].is_cuda else [frame.numpy() for frame in frames]


def prepare_thread(device: torch.device) -> None:
    """The first call on every thread that makes batches.

    A new thread starts on GPU 0, where its first CUDA call would open a context of about half a
    gigabyte. And torch's OpenMP helpers would spin on the cores that DALI needs; OpenMP's own
    setting holds for the calling thread alone, unlike `torch.set_num_threads`.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.get_num_threads()  # torch sets its default at a thread's first call
    getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)(1)
