"""`explain`: a loader's DALI graph, for a device that need not be there."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from dali_pipes.errors import OptionError, plain
from dali_pipes.graph import dali_internals
from dali_pipes.graph.video import VideoPipeline
from dali_pipes.text_tables import as_text
from dali_pipes.wrappers.loader import Loader
from dali_pipes.wrappers.runtime import devices


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table of the operators, in an order in which they can run."""

    device: str
    inputs: list[str]
    operators: list[dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        """The graph, as JSON can hold it.

        `inputs` names what the host feeds for each batch. Each of `operators` has DALI's `name`
        for it, its `device` (cpu, mixed or gpu), its constant `arguments`, and the names of its
        `inputs` and `outputs`. Arguments that differ by sample are among the inputs.
        """
        return copy.deepcopy(vars(self))

    def __repr__(self) -> str:
        rows = [
            (op["name"], op["device"], ", ".join(map(_argument, op["arguments"].items())))
            for op in self.operators
        ]
        on_gpu = sum(op["device"] != "cpu" for op in self.operators)
        heading = (
            f"On {self.device}: {len(self.inputs)} inputs and {len(rows)} operators, "
            f"{on_gpu} of them on the GPU"
        )
        return f"{plain(heading)}\n\n{as_text(rows, ('Operator', 'Device', 'Arguments'))}"


def explain(loader: Loader, device: str | int | torch.device | None = None) -> Explanation:
    """The DALI graph that a loader would run on a device. Nothing runs, and no GPU is needed.

    Args:
        loader: Its store, transforms, targets and settings make the graph. Its device does not.
        device: `"cuda"`, `"cpu"` or `"auto"`. By default the loader's.

    Examples:
        >>> graph = dp.explain(loader, device="cuda").to_dict()
        >>> assert any(op["device"] == "mixed" for op in graph["operators"])
    """
    if not isinstance(loader, Loader):
        raise OptionError(f"explain needs a dali_pipes.Loader, not a {type(loader).__name__}.")
    config = loader.frozen_config
    if device is not None:
        config = replace(config, device=devices.named_device(device))
    compiled = config.pipeline
    pipelines = [compiled.define(config.batch_size, 1, None)[0]]
    where = compiled.decoder.clips_device
    if compiled.decoder.storage == "vp9" or (compiled.decoder.takes_clips and where == "gpu"):
        pipelines.insert(0, VideoPipeline(where, config.batch_size, 1, None).pipeline)
    operators = [op for pipeline in pipelines for op in dali_internals.operators(pipeline)]
    inputs = [op["outputs"][0] for op in operators if op["name"] == "ExternalSource"]
    return Explanation(config.device.type, inputs, operators)


def _argument(item: tuple[str, Any]) -> str:
    text = f"{item[0]}={item[1]}"
    return text if len(text) <= 48 else f"{text[:45]}..."
