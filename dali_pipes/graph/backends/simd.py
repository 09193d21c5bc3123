"""A numba type for one pixel in a SIMD register, which numba does not find by itself.

A pixel is four adjacent floats, of which those past the last channel are ignored.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

_VECTOR = ir.VectorType(ir.FloatType(), 4)
_Pixel = type("Pixel", (types.Type,), {})
_pixel = _Pixel("pixel")
register_model(_Pixel)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _VECTOR.as_pointer())


@intrinsic
def black(typing: Any) -> Any:
    """A pixel of zeros."""
    return _pixel(), lambda *_: ir.Constant(_VECTOR, None)


def _multiply_add(builder: Any, total: Any, weight: Any, pixel: Any) -> Any:
    weights = ir.Constant(_VECTOR, None)
    for lane in range(4):
        weights = builder.insert_element(weights, weight, ir.IntType(32)(lane))
    fuse = ["contract"]
    return builder.fadd(total, builder.fmul(weights, pixel, flags=fuse), flags=fuse)


@intrinsic
def plus(typing: Any, total: Any, weight: Any, array: Any, index: Any) -> Any:
    """`total + weight * array[index : index + 4]`, where `index` counts the flattened array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pixel = builder.load(_pointer(context, builder, array, *values[2:]), align=4)
        return _multiply_add(builder, values[0], values[1], pixel)

    return _pixel(_pixel, types.float32, array, types.intp), emit


@intrinsic
def plus_pixel(typing: Any, total: Any, weight: Any, pixel: Any) -> Any:
    """`total + weight * pixel`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _multiply_add(builder, *values)

    return _pixel(_pixel, types.float32, _pixel), emit


@intrinsic
def store(typing: Any, pixel: Any, array: Any, index: Any) -> Any:
    """`array[index : index + 4] = pixel`, where `index` counts the flattened array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[0], _pointer(context, builder, array, *values[1:]), align=4)

    return types.void(_pixel, array, types.intp), emit
