"""A numba type for one pixel in a SIMD register, which numba does not find by itself.

A pixel is four adjacent floats, of which those past the last channel are ignored.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

from dali_pipes.graph.backends.c_functions import Intrinsic

_VECTOR = ir.VectorType(ir.FloatType(), 4)
_Pixel = type("Pixel", (types.Type,), {})
_pixel = _Pixel("pixel")
register_model(_Pixel)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pointer(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, index: ir.Value
) -> ir.Value:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _VECTOR.as_pointer())


@intrinsic
def black(typing: Context) -> Intrinsic:
    """A pixel of zeros."""
    return _pixel(), lambda *_: ir.Constant(_VECTOR, None)


def _multiply_add(
    builder: ir.IRBuilder, total: ir.Value, weight: ir.Value, pixel: ir.Value
) -> ir.Value:
    weights = ir.Constant(_VECTOR, None)
    for lane in range(4):
        weights = builder.insert_element(weights, weight, ir.IntType(32)(lane))
    fuse = ["contract"]
    return builder.fadd(total, builder.fmul(weights, pixel, flags=fuse), flags=fuse)


@intrinsic
def plus(
    typing: Context, total: types.Type, weight: types.Type, array: types.Type, index: types.Type
) -> Intrinsic:
    """`total + weight * array[index : index + 4]`, where `index` counts the flattened array."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        pixel = builder.load(_pointer(context, builder, array, *values[2:]), align=4)
        return _multiply_add(builder, values[0], values[1], pixel)

    return _pixel(_pixel, types.float32, array, types.intp), emit


@intrinsic
def plus_pixel(
    typing: Context, total: types.Type, weight: types.Type, pixel: types.Type
) -> Intrinsic:
    """`total + weight * pixel`."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return _multiply_add(builder, *values)

    return _pixel(_pixel, types.float32, _pixel), emit


@intrinsic
def store(typing: Context, pixel: types.Type, array: types.Type, index: types.Type) -> Intrinsic:
    """`array[index : index + 4] = pixel`, where `index` counts the flattened array."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        builder.store(values[0], _pointer(context, builder, array, *values[1:]), align=4)

    return types.void(_pixel, array, types.intp), emit
