"""All uses of DALI's private parts. Only the minor versions that are tested may be installed."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from nvidia.dali import Pipeline, fn, ops, types
from nvidia.dali.data_node import DataNode
from nvidia.dali.tensors import TensorCPU, TensorGPU, TensorListCPU, TensorListGPU

from dali_pipes.aliases import JsonObject

# DALI's public `numba_function` imports numba's CUDA side, and compiles its functions anew for
# each graph, which takes seconds. This is the operator behind it.
_NumbaFunction = ops.python_op_factory("NumbaFunction", "NumbaFunction", "NumbaFuncImpl", False)
_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
#: One sample, and one batch, of a pipeline's output.
DaliTensor: TypeAlias = TensorCPU | TensorGPU
DaliBatch: TypeAlias = TensorListCPU | TensorListGPU


def split(node: DataNode, condition: DataNode) -> Sequence[DataNode]:
    """With `merge`, the operators behind DALI's `if`, whose source rewriting takes seconds."""
    return fn._conditional.split(node, predicate=condition)


def merge(halves: Sequence[DataNode], condition: DataNode) -> DataNode:
    return fn._conditional.merge(*halves, predicate=condition)


def numba_function(
    inputs: Sequence[tuple[DataNode, types.DALIDataType, int]],
    output: tuple[types.DALIDataType, int],
    run: int,
    set_up: int,
) -> DataNode:
    """Call the C functions at two addresses. Each tensor is listed with its type and its rank."""
    nodes, kinds, ranks = map(list, zip(*inputs, strict=True))
    operator = _NumbaFunction(
        run_fn=run,
        setup_fn=set_up,
        in_types=kinds,
        ins_ndim=ranks,
        out_types=[output[0]],
        outs_ndim=[output[1]],
    )
    return operator(*nodes)


def called(name: str) -> dict[str, str]:
    """The arguments with which DALI's errors call an operator of `ops` by this name."""
    return {"_display_name": name}


def is_broadcast(batch: object) -> bool:
    """Whether all samples are one array in memory, as `np.broadcast_to` makes them."""
    if not (isinstance(batch, np.ndarray) and batch.ndim > 1 and batch.size):
        return False
    return batch.strides[0] == 0 and bool(batch[0].flags.c_contiguous)


def feed_input(pipeline: Pipeline, name: str, batch: np.ndarray | Sequence[object]) -> None:
    """Feed a built pipeline, without searching all its operators or checking each sample."""
    if is_broadcast(batch):
        shared = TensorListCPU.broadcast(TensorCPU(batch[0], ""), len(batch))
        pipeline._pipe.SetExternalTLInput(name, shared, None, False)
    elif isinstance(batch, np.ndarray):
        pipeline._pipe.SetExternalTLInput(name, TensorListCPU(batch, ""), None, False)
    elif isinstance(batch[0], np.ndarray):
        tensors = [TensorCPU(array, "") for array in batch]
        pipeline._pipe.SetExternalTensorInput(name, tensors, None, False)
    else:
        pipeline._feed_input(name, batch)


def shut_down(pipeline: Pipeline) -> None:
    """Stop DALI's threads and free its buffers, whoever still refers to the pipeline."""
    pipeline._shutdown()


def fork_safe(pipeline: Pipeline) -> Pipeline:
    """Make the pipeline safe to inherit through a fork."""
    _pipelines.add(pipeline)
    return pipeline


def _abandon_inherited() -> None:
    """A forked child has none of DALI's threads, so shutting a pipeline down would hang it."""
    for pipeline in _pipelines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline._pipe))
        pipeline._pipe = None


os.register_at_fork(after_in_child=_abandon_inherited)


def operators(pipeline: Pipeline) -> Iterator[JsonObject]:
    """A defined pipeline's operators, each after those whose outputs it takes."""
    pipeline._build_graph()
    for instance in pipeline._ops:
        operator = instance._op
        constants = {
            name: _plain(value)
            for name, value in operator._init_args.items()
            if not name.startswith("_")
        }
        if type(operator).__name__ == "ExternalSource":
            constants["name"] = instance.name
        yield {
            "name": getattr(operator, "schema_name", type(operator).__name__),
            "device": operator.device,
            "arguments": constants,
            "inputs": [node.name for node in instance.inputs],
            "outputs": [node.name for node in instance.outputs],
        }


def outputs(pipeline: Pipeline) -> list[str]:
    """The names of a defined pipeline's outputs."""
    return [node.name for node in pipeline._graph_outputs]


def uploads(pipeline: Pipeline) -> list[str]:
    """The tensors that DALI copies to the GPU for each batch, which no operator of it shows."""
    pipeline._build_graph()
    inputs = [node for instance in pipeline._ops for node in instance.inputs]
    made_on_cpu = {
        node.name for instance in pipeline._ops for node in instance.outputs if node.device == "cpu"
    }
    used_on_gpu = [node.name for node in inputs + pipeline._graph_outputs if node.device == "gpu"]
    return [name for name in dict.fromkeys(used_on_gpu) if name in made_on_cpu]


def _plain(value: object) -> object:
    """An argument as JSON can hold it. DALI's enumerations go by their names."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return getattr(value, "name", value)
