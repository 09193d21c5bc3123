"""DALI's video decoder, in a pipeline of its own.

It gives one sample a clip, and the transforms take one a frame. No operator can change the size of
a batch, so the frames are fed on to the image graph, on their device.
"""

from collections.abc import Sequence

from nvidia.dali import Pipeline, fn

from dali_pipes.fields import Size
from dali_pipes.graph import dali_internals
from dali_pipes.graph.dali_internals import DaliTensor
from dali_pipes.video.nvdec import Excerpt

#: On a GPU, DALI holds this many RGB frames for every excerpt of a run, all at once.
_BUFFERED_FRAMES = 8
_MOST_BUFFERED_BYTES = 2**30


class VideoPipeline:
    """`device` is `"gpu"` for NVDEC, or `"cpu"`, where DALI decodes only VP8 and VP9.

    It is given up to `most_excerpts` at a time, and no frame is higher or wider than `largest`.
    """

    def __init__(
        self,
        device: str,
        most_excerpts: int,
        num_threads: int,
        device_id: int | None,
        largest: Size,
    ) -> None:
        gpu = device == "gpu"
        device_id = device_id if gpu else None
        batch_size = most_excerpts
        if gpu:
            excerpt_bytes = _BUFFERED_FRAMES * largest[0] * largest[1] * 3
            batch_size = min(most_excerpts, max(_MOST_BUFFERED_BYTES // excerpt_bytes, 1))
        self.pipeline = Pipeline(batch_size, num_threads, device_id, prefetch_queue_depth=1)
        with dali_internals.fork_safe(self.pipeline):
            files, frames = (fn.external_source(name=name) for name in ("files", "frames"))
            clips = fn.decoders.video(files, frames=frames, device="mixed" if gpu else "cpu")
            self.pipeline.set_outputs(clips)

    def decode(self, excerpts: Sequence[Excerpt]) -> list[DaliTensor]:
        """A `T×H×W×3` tensor for each, from as many runs as DALI's buffers need."""
        decoded, size = [], self.pipeline.max_batch_size
        for start in range(0, len(excerpts), size):
            some = excerpts[start : start + size]
            files, frames = [excerpt.file for excerpt in some], [excerpt.frames for excerpt in some]
            (clips,) = self.pipeline.run(files=files, frames=frames)
            decoded += [clips[index] for index in range(len(clips))]
        return decoded

    def close(self) -> None:
        dali_internals.shut_down(self.pipeline)
