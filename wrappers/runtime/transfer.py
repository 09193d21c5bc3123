"""Moving the tensors inside a batch's lists, tuples and dicts to a device."""

import copy
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch


def map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    return _map(value, lambda tensor, _: function(tensor), ())


def to_device(value: Any, device: torch.device) -> Any:
    """One copy for each key, however many samples have a tensor under it.

    The copies are queued on the current stream, and nothing waits for them.
    """
    groups: defaultdict[Any, list[torch.Tensor]] = defaultdict(list)

    def collect(tensor: torch.Tensor, key: tuple[Any, ...]) -> None:
        if tensor.device != device:
            groups[key, tensor.dtype].append(tensor)

    def replace(tensor: torch.Tensor, key: tuple[Any, ...]) -> torch.Tensor:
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


def _map(value: Any, function: Callable[..., Any], key: tuple[Any, ...]) -> Any:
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
        items = [_map(item, function, (*key, place)) for place, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
