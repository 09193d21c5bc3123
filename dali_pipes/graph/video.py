"""DALI's video decoder, in a pipeline of its own.

It gives one sample a clip, and the transforms take one a frame. No operator can change the size of
a batch, so the frames are fed on to the image graph, on their device.
"""

from collections.abc import Sequence
from typing import Any

from nvidia.dali import Pipeline, fn

from dali_pipes.graph import dali_internals
from dali_pipes.video.nvdec import Excerpt


class VideoPipeline:
    """`device` is `"gpu"` for NVDEC, or `"cpu"`, where DALI decodes only VP8 and VP9."""

    def __init__(
        self, device: str, batch_size: int, num_threads: int, device_id: int | None
    ) -> None:
        gpu = device == "gpu"
        device_id = device_id if gpu else None
        self.pipeline = Pipeline(batch_size, num_threads, device_id, prefetch_queue_depth=1)
        with dali_internals.fork_safe(self.pipeline):
            files, frames = (fn.external_source(name=name) for name in ("files", "frames"))
            clips = fn.decoders.video(files, frames=frames, device="mixed" if gpu else "cpu")
            self.pipeline.set_outputs(clips)

    def decode(self, excerpts: Sequence[Excerpt]) -> list[Any]:
        """A `T×H×W×3` tensor for each."""
        files, frames = map(list, zip(*excerpts, strict=True))
        (clips,) = self.pipeline.run(files=files, frames=frames)
        return [clips[at] for at in range(len(clips))]

    def close(self) -> None:
        dali_internals.shut_down(self.pipeline)
