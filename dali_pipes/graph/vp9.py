"""Decoding VP9 clips, in a pipeline of their own.

DALI's video decoder gives one sample a clip, and the transforms take one a frame. No operator can
change the size of a batch, so the frames are fed on to the image graph, on their device.
"""

from typing import Any

from nvidia.dali import Pipeline, fn

from dali_pipes.errors import StoreError
from dali_pipes.graph.runner import tracked
from dali_pipes.graph.stage import Plan
from dali_pipes.store.reader import Store


def pipeline(batch_size: int, num_threads: int, gpu: bool, device_id: int | None) -> Pipeline:
    with Pipeline(batch_size, num_threads, device_id, prefetch_queue_depth=1) as defined:
        files, frames = (fn.external_source(name=name) for name in ("files", "frames"))
        defined.set_outputs(
            fn.decoders.video(files, frames=frames, device="mixed" if gpu else "cpu")
        )
    return defined


class ClipDecoder:
    def __init__(
        self, store: Store, batch_size: int, num_threads: int, device_id: int | None
    ) -> None:
        self._store = store
        self._pipeline = tracked(
            pipeline(batch_size, num_threads, device_id is not None, device_id)
        )

    def decode(self, batch: Plan) -> Any:
        """A batch of `T×H×W×3` clips."""
        try:
            return self._pipeline.run(files=batch.feeds["clips"], frames=batch.feeds["frames"])[0]
        except Exception as error:
            names = ", ".join(map(self._store.filename, batch.sample_rows))
            raise StoreError(
                f"One of the videos {names} in {self._store.path} cannot be decoded; "
                f"Store.verify() names damaged files. {error}"
            ) from error

    def close(self) -> None:
        self._pipeline._shutdown()
