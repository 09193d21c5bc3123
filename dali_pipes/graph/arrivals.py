"""How the images that Python steps have made enter a pipeline.

Whoever ran those steps has put them among the batch's inputs already.
"""

from collections.abc import Mapping

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import GraphBuilder, Inputs
from dali_pipes.graph.decoding import ImageDecoder, decode
from dali_pipes.graph.stage import BatchParams, Plan, Stage
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.ir.sections import arrival_name
from dali_pipes.store import forms

#: Finished tensors pass DALI by. This takes their place, so that each view still has an output.
PLACEHOLDER = np.zeros((1, 1, 1), np.uint8)


def input_name(view: int) -> str:
    """The input that holds a view's images."""
    return f"{arrival_name(view)}.images" if view else "images"


class ArrivalDecoder(ImageDecoder):
    """Pixels from Python are one more form. A live dataset may also give files."""

    def __init__(self, stored: ImageDecoder, spec: ImageSpec, backend: Backend) -> None:
        self._stored = stored
        form = forms.EncodedFiles() if spec.is_encoded else forms.RawFiles()
        super().__init__(stored.source, form, spec.channels, backend, None)
        self.spec = spec

    def places(self, rows: np.ndarray, frames: np.ndarray | None) -> np.ndarray:
        return self._stored.places(rows, frames)

    def plan(self, batch: BatchParams) -> Plan:
        return {}

    def emit(self, builder: GraphBuilder, region: Inputs | None, packed: bool) -> DataNode:
        if not self.spec.is_encoded:
            return super().emit(builder, region, packed)
        options = self.backend.decoder_options(region is not None, self.source.images.largest)
        return decode(builder.input(self.input), region, self.spec.channels, **options)

    def _channels(self, wanted: int) -> int:
        return wanted


class ArrivalStage(Stage[ops.Arrival]):
    def plan(self, batch: BatchParams) -> Plan:
        images = batch.inputs[f"{self.node.prefix}images"]
        batch.sizes = np.array([image.shape[:2] for image in images])
        return {}

    def emit(self, images: DataNode | None, inputs: Inputs) -> DataNode:
        builder = inputs.builder
        return builder.to_device(builder.input(f"{inputs.prefix}images", layout="HWC"))

    def stackable(self) -> Mapping[str, np.ndarray]:
        return {}
