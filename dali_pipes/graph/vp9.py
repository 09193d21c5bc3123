"""Decoding VP9 clips, in a pipeline of their own.

DALI's video decoder gives one sample a clip, and the transforms take one a frame. No operator can
change the size of a batch, so the frames are fed on to the image graph, on their device.
"""

from typing import Any

from nvidia.dali import Pipeline, fn

from dali_pipes.errors import StoreError
from dali_pipes.graph import dali_internals
from dali_pipes.graph.decoding import ImageDecoder
from dali_pipes.graph.stage import BatchParams


class ClipDecoder:
    def __init__(
        self, decoder: ImageDecoder, batch_size: int, num_threads: int, device_id: int | None
    ) -> None:
        self._source, gpu = decoder.source, decoder.clips_device == "gpu"
        device_id = device_id if gpu else None
        self.pipeline = Pipeline(batch_size, num_threads, device_id, prefetch_queue_depth=1)
        with dali_internals.fork_safe(self.pipeline):
            files, frames = (fn.external_source(name=name) for name in ("files", "frames"))
            clips = fn.decoders.video(files, frames=frames, device="mixed" if gpu else "cpu")
            self.pipeline.set_outputs(clips)

    def decode(self, batch: BatchParams) -> Any:
        """A batch of `T×H×W×3` clips."""
        try:
            return self.pipeline.run(files=batch.inputs["clips"], frames=batch.inputs["frames"])[0]
        except Exception as error:
            names = ", ".join(map(self._source.filename, batch.sample_rows))
            raise StoreError(
                f"One of the videos {names} in {self._source.title} cannot be decoded; "
                f"Store.verify() names damaged files. {error}"
            ) from error

    def close(self) -> None:
        dali_internals.shut_down(self.pipeline)
