"""Putting together the values that Python has made for a batch's samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from dali_pipes.errors import OptionError
from dali_pipes.wrappers.runtime.transfer import map_tensors


def collated(values: Sequence[Any]) -> Any:
    """As torch collates them. What it cannot stack comes as a list, and so do objects."""
    if any(map(_are_objects, values)):
        return list(values)
    try:
        return collate(
            list(values), collate_fn_map={**default_collate_fn_map, torch.Tensor: _stacked}
        )
    except (KeyError, RuntimeError, TypeError):
        first = values[0]
    # Its other parts may still stack.
    if all(type(value) is dict and value.keys() == first.keys() for value in values):
        return {key: collated([value[key] for value in values]) for key in first}
    return list(values)


def in_loaders_form(finished: Any, dtype: torch.dtype, channels_last: bool) -> Any:
    """What a recipe's last step has made, in the loader's type and memory format."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and dtype == torch.uint8:
            raise OptionError("The last Python step gives floats, which dtype=uint8 cannot hold.")
        if tensor.is_floating_point():
            tensor = tensor.to(dtype)
        if channels_last and tensor.ndim == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    return map_tensors(finished, convert)


def _stacked(tensors: list[torch.Tensor], **_: object) -> torch.Tensor:
    """Contiguous, also of views. NumPy asks for huge pages, which are much faster to fill."""
    first = tensors[0]
    is_image = first.is_cpu and first.ndim == 3 and first.numel() > 0
    if not is_image or any(tensor.dtype != first.dtype for tensor in tensors):
        return torch.stack(tensors).contiguous()
    memory = torch.from_numpy(np.empty(len(tensors) * first.nbytes, np.uint8))
    return torch.stack(tensors, out=memory.view(first.dtype).view(len(tensors), *first.shape))


def _are_objects(value: object) -> bool:
    """A dict of boxes, or a list of dicts. Their numbers can only agree by chance."""
    if isinstance(value, Mapping):
        return "boxes" in value
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)
