"""`explain`: a loader's DALI graph, for a device that need not be there."""

import copy
from dataclasses import dataclass, field

import torch

from dali_pipes.aliases import JsonObject
from dali_pipes.errors import OptionError, listing, plain
from dali_pipes.graph import dali_internals
from dali_pipes.graph.decoding import ImageDecoder
from dali_pipes.graph.programs.stages import KernelStage
from dali_pipes.graph.video import VideoPipeline
from dali_pipes.ir import Node, ops
from dali_pipes.text_tables import as_text
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.config import Config, compile_config
from dali_pipes.wrappers.ladder import path_taken
from dali_pipes.wrappers.loader import Loader
from dali_pipes.wrappers.runtime import devices


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table of the operators, in an order in which they can run."""

    device: str
    inputs: list[str]
    operators: list[JsonObject]
    uploads: list[str] = field(default_factory=list)

    def to_dict(self) -> JsonObject:
        """The graph, as JSON can hold it.

        `inputs` names what the host feeds for each batch. Each of `operators` has DALI's `name`
        for it, its `device` (cpu, mixed or gpu), its constant `arguments`, and the names of its
        `inputs` and `outputs`. Arguments that differ by sample are among the inputs. The CUDA
        kernel is listed as the operator `PixelProgramKernel`, once for each view that has it.
        Each Python step is an operator `Python`, between the pipelines before and after it.
        `uploads` names what is copied from the host to the GPU for each batch, apart from the
        files that a decoder takes.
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
        if self.uploads:
            heading += f". Uploaded for each batch: {listing(self.uploads)}"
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
    config, compiled = loader.frozen_config, loader.compiled_recipe
    if device is not None:
        config = config.with_hardware(device=devices.named_device(device))
        compiled = compile_config(config)

    operators: list[JsonObject] = []
    uploads: list[str] = []
    for section in compiled.sections_that_run:
        operators += [_python_operator(step) for run in section.runs for step in run.steps]
        its_operators, its_uploads = _pipeline_of(section, config)
        operators += its_operators
        uploads += its_uploads
    inputs = [op["outputs"][0] for op in operators if op["name"] == "ExternalSource"]
    return Explanation(config.hardware.device.type, inputs, operators, uploads)


def _pipeline_of(section: CompiledRecipe, config: Config) -> tuple[list[JsonObject], list[str]]:
    """A section's operators, and what it uploads."""
    compiled, batch_size = section.pipeline, config.batching.batch_size
    images_pipeline, _ = compiled.define(batch_size, 1, None)
    operators = list(dali_internals.operators(images_pipeline))
    decoder = compiled.decoder
    if _has_video_pipeline(decoder):
        largest = config.source.images.largest
        video = VideoPipeline(decoder.clips_device, batch_size, 1, None, largest)
        operators = [*dali_internals.operators(video.pipeline), *operators]

    uploads = dali_internals.uploads(images_pipeline)
    outputs = dali_internals.outputs(images_pipeline)
    for view, stage in compiled.kernel_stages.items():
        operators.append(_kernel_operator(stage, outputs[view]))
        uploads.append(stage.programs_name)
    has_stepped_down = config.hardware.on_gpu and path_taken(config.hardware, compiled) == "cpu"
    if has_stepped_down and not section.hands_over:
        uploads += outputs
    return operators, uploads


def _python_operator(step: Node[ops.Python]) -> JsonObject:
    is_joint = isinstance(step.op, ops.JointPython)
    return {
        "name": "Python",
        "device": "cpu",
        "arguments": {"function": step.title, "image": step.op.held_as, "joint": is_joint},
        "inputs": [],
        "outputs": [step.name],
    }


def _has_video_pipeline(decoder: ImageDecoder) -> bool:
    """Whether DALI decodes clips, and not PyAV."""
    if not decoder.takes_clips:
        return False
    return decoder.clips_device == "gpu" or not decoder.form.needs_pyav


def _kernel_operator(stage: KernelStage, images: str) -> JsonObject:
    return {
        "name": "PixelProgramKernel",
        "device": "gpu",
        "arguments": {"transforms": list(stage.node.transforms)},
        "inputs": [images, stage.programs_name],
        "outputs": [stage.node.name],
    }


def _argument(item: tuple[str, object]) -> str:
    text = f"{item[0]}={item[1]}"
    return text if len(text) <= 48 else f"{text[:45]}..."
