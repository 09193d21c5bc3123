"""Turning functions into the C functions that DALI's numba operator calls, and caching those.

For each batch DALI first calls a set-up function, which sees the inputs' shapes and writes the
outputs'. It then calls a run function for each sample, with the addresses of its tensors.

A run function goes by the shapes that DALI gives it, never by planned ones. It cannot raise, so on
a misfit it only clears its output. `graph.sizes` and `graph.custom` raise for the two causes.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from llvmlite import ir
from numba import carray, cfunc, njit, types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from dali_pipes.errors import warn

#: What an intrinsic gives numba: its signature, and a function that emits its LLVM code.
Intrinsic = tuple[Signature, Callable[..., object]]


class Addresses(Protocol):
    """A C array with an address for each of an operator's tensors, or for each one's shape."""

    def __getitem__(self, index: int) -> int: ...


_TABLE, _COUNT = types.CPointer(types.int64), types.int32
# For the outputs and then the inputs: their addresses, shapes, ranks and number.
_RUN = types.void(_TABLE, _TABLE, _TABLE, _COUNT, _TABLE, _TABLE, _TABLE, _COUNT)
# For the outputs and then the inputs: their shapes, ranks and number. Last, the batch's size.
_SET_UP = types.void(_TABLE, _TABLE, _COUNT, _TABLE, _TABLE, _COUNT, _COUNT)
#: The files from which compiled code calls functions or takes constants, within `graph`.
_CALLED_FILES = (
    "backends/c_functions.py",
    "backends/fused_resize.py",
    "backends/simd.py",
    "programs/cpu_*.py",
    "programs/steps.py",
)


def c_functions(run: Callable[..., None], set_up: Callable[..., None]) -> tuple[CFunc, CFunc]:
    """The operator's `run_fn` and `setup_fn`.

    numba caches them beside their files or, where those are read-only, in the user's cache folder.
    """
    return _compiled(run, _RUN), _compiled(set_up, _SET_UP)


@functools.cache
def _compiled(function: Callable[..., None], signature: Signature) -> CFunc:
    # numba renews its cache only when the function's own file or its name changes.
    function.__qualname__ += f"_{_digest_of_called_files()}"
    try:
        return cfunc(signature, cache=True)(function)
    except (OSError, RuntimeError) as error:
        if signature is _RUN:  # set-up functions take no time to speak of
            warn(
                f"The CPU's operators are compiled in each process, which takes seconds ({error}); "
                "set NUMBA_CACHE_DIR to a folder that can be written."
            )
        return cfunc(signature)(function)


@functools.cache
def _digest_of_called_files() -> str:
    graph = Path(__file__).parents[1]
    paths = sorted(path for pattern in _CALLED_FILES for path in graph.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]


@intrinsic
def at_address(typing: Context, address: types.Type) -> Intrinsic:
    """An integer as a pointer."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


@njit
def shape_of(shapes: Addresses, number: int) -> tuple[int, int, int]:
    """The first three sides of one of a run function's tensors."""
    first, second, third = carray(at_address(shapes[number]), 3, np.int64)
    return first, second, third


@njit
def length_of(shapes: Addresses, number: int) -> int:
    """The first side of one of a run function's tensors."""
    return int(carray(at_address(shapes[number]), 1, np.int64)[0])


@njit(error_model="numpy")
def copy_values(out: np.ndarray, values: np.ndarray) -> None:
    """As many as both have. numba's assignment to a slice is many times slower."""
    for i in range(min(len(out), len(values))):
        out[i] = values[i]


@njit
def clear_output(outputs: Addresses, output_shapes: Addresses, value_size: int) -> None:
    """All that a run function does with tensors that it was not made for."""
    first, second, third = shape_of(output_shapes, 0)
    out = carray(at_address(outputs[0]), first * second * third * value_size, np.uint8)
    for i in range(len(out)):
        out[i] = 0


def same_shape(
    outputs: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
    samples: int,
) -> None:
    """The output has the shape of the first input."""
    for sample in range(samples):
        for axis in range(3):
            shape = carray(at_address(outputs[sample]), 3, np.int64)
            shape[axis] = carray(at_address(inputs[sample]), 3, np.int64)[axis]


def third_shape(
    outputs: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
    samples: int,
) -> None:
    """DALI asks for the outputs' shapes, and shows only the inputs' shapes. The third one tells."""
    for sample in range(samples):
        shape = carray(at_address(outputs[sample]), 3, np.int64)
        wanted = carray(at_address(inputs[2 * samples + sample]), 3, np.int64)
        for axis in range(3):
            shape[axis] = wanted[axis]


def third_size(
    outputs: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
    samples: int,
) -> None:
    """`third_shape`, with one channel."""
    for sample in range(samples):
        shape = carray(at_address(outputs[sample]), 3, np.int64)
        wanted = carray(at_address(inputs[2 * samples + sample]), 2, np.int64)
        shape[0], shape[1], shape[2] = wanted[0], wanted[1], 1
