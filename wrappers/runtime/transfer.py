"""Moving the tensors inside a batch's lists, tuples and dicts to a device."""

import copy
from collections import UserDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

#: A tensor, or any nesting of lists, tuples and dicts. It keeps its structure.
_Nested = TypeVar("_Nested")
#: The keys and tuple indices that lead to a tensor.
_Path = tuple[Hashable, ...]


def map_tensors(value: _Nested, function: Callable[[torch.Tensor], object]) -> _Nested:
    return _map(value, lambda tensor, _: function(tensor), ())


def to_device(value: _Nested, device: torch.device) -> _Nested:
    """One copy for each key, however many samples have a tensor under it.

    The copies are queued on the current stream, and nothing waits for them.
    """
    groups: defaultdict[tuple[_Path, torch.dtype], list[torch.Tensor]] = defaultdict(list)

    def collect(tensor: torch.Tensor, key: _Path) -> None:
        if tensor.device != device:
            groups[key, tensor.dtype].append(tensor)

    def replace(tensor: torch.Tensor, key: _Path) -> torch.Tensor:
        return tensor if tensor.device == device else next(moved[key, tensor.dtype])

    _map(value, collect, ())
    moved = {key: _together(tensors, device) for key, tensors in groups.items()}
    return _map(value, replace, ()) if moved else value


def _together(tensors: list[torch.Tensor], device: torch.device) -> Iterator[torch.Tensor]:
    lengths = [tensor.numel() for tensor in tensors]
    # torch keeps a pinned buffer from being used again until the copy from it has ended.
    buffer = torch.empty(sum(lengths), dtype=tensors[0].dtype, pin_memory=device.type == "cuda")
    torch.cat([tensor.reshape(-1) for tensor in tensors], out=buffer)
    pieces = buffer.to(device, non_blocking=True).split(lengths)
    return (piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True))


def _map(value: object, function: Callable[[torch.Tensor, _Path], object], key: _Path) -> Any:
    """`function` also gets each tensor's path, without its place in any list of samples."""
    if isinstance(value, torch.Tensor):
        return function(value, key)
    if isinstance(value, dict):
        return {name: _map(item, function, (*key, name)) for name, item in value.items()}
    if isinstance(value, UserDict):  # such as what a tokenizer gives, which keeps its methods
        mapped = copy.copy(value)
        mapped.data = _map(value.data, function, key)
        return mapped
    if isinstance(value, list):
        return [_map(item, function, key) for item in value]
    if isinstance(value, tuple):
        items = [_map(item, function, (*key, index)) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
