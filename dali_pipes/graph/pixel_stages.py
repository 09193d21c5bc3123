"""The stages that are a few operators, the same on both devices."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.backends import in_numba, kernels
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.stage import BatchParams, Stage
from dali_pipes.ir import Node, OpType, ops

#: DALI's constant for each filter, and how many pixels it reaches on each side.
FILTERS = {
    "nearest": (types.INTERP_NN, 1),
    "bilinear": (types.INTERP_LINEAR, 1),
    "bicubic": (types.INTERP_CUBIC, 2),
    "lanczos": (types.INTERP_LANCZOS3, 3),
}
_TYPES = {"float32": types.FLOAT, "float16": types.FLOAT16, "uint8": types.UINT8}
#: This shift makes a point on the line between two pixels fall where Pillow puts it.
_TIE_BREAK = np.array([[0, 0, 2e-4], [0, 0, 2e-4], [0, 0, 0]])


class _Packable(Stage[OpType]):
    @classmethod
    def can_pack(cls, node: Node[Any]) -> bool:
        return True


class TransposeStage(_Packable[ops.Transpose]):
    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        batch.sizes = batch.sizes[:, ::-1]
        if batch.coordinates:
            batch.coordinates.move(np.eye(3)[[1, 0, 2]], batch.active)
        return {}

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        order = [0, 2, 1, 3] if self.packed else [1, 0, 2]
        return fn.transpose(images, perm=order, transpose_layout=False)

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        return self.emit(ids, inputs)


class GrayStage(_Packable[ops.Gray]):
    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        return kernels.gray(images, inputs.channels, self.op.channels)


class NormalizeStage(_Packable[ops.Normalize]):
    @property
    def mean_and_std(self) -> np.ndarray:
        """In the units of the stage's input."""
        unit = (1 if self.node.input.is_float else 255) / (255 if self.op.dtype == "uint8" else 1)
        return (np.array([self.op.mean or [0], self.op.std or [1]]) * unit).astype(np.float32)

    def emit(self, images: DataNode, inputs: Inputs, mirror: DataNode | None = None) -> DataNode:
        mean, std = self.mean_and_std.tolist()
        layout = "F" * self.packed + ("HWC" if self.op.channels_last else "CHW")
        output = {"dtype": _TYPES[self.op.dtype], "output_layout": layout}
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=mirror, **output)


class WarpStage(Stage[ops.Warp]):
    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        matrices, batch.sizes = self.op.draw(batch.random_for(self.node), batch.sizes)
        if batch.coordinates:
            batch.coordinates.move(np.linalg.inv(matrices), batch.active)
            batch.coordinates.clip(batch.sizes, batch.active)
        rows = 2 if self.node.input.dense else 3
        inputs = {"matrix": warp_input(matrices)[:, :rows], "size": batch.sizes.astype(np.float32)}
        own = (
            in_numba.plan_sized(matrices[:, :2], self.op.fill, batch.sizes)
            if self._in_numba
            else {}
        )
        return inputs | own

    @property
    def _in_numba(self) -> bool:
        is_rgb = self.node.input.channels == len(self.op.fill) == 3 and not self.node.input.is_float
        is_usual = self.op.is_affine and self.op.interpolation == "bilinear"
        return self.backend.uses_numba and is_rgb and is_usual

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        if self._in_numba:
            return in_numba.sized("warp_bilinear", [images], inputs)
        if self.node.input.dense:  # only this operator takes any number of channels
            return fn.warp_affine(
                images,
                matrix=inputs["matrix"],
                size=inputs["size"],
                interp_type=FILTERS[self.op.interpolation][0],
                fill_value=self.op.fill[0],
            )
        return warp(images, inputs, self.op.interpolation, self.op.fill, inputs["size"])

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        return warp(ids, inputs, "nearest", [fill], inputs["size"])


class BlurStage(Stage[ops.Blur]):
    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        return kernels.separable_inputs(*self.op.draw(batch.random_for(self.node), batch.sizes))

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        return kernels.separable(images, inputs, "reflect_101")


class EraseStage(Stage[ops.Erase]):
    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        inputs: dict[str, Any] = {}
        drawn = self.op.draw(batch.random_for(self.node), batch.sizes)
        for number, (chosen, corners, sizes, fills) in enumerate(drawn):
            if self.op.fill == "random":
                own = {**_noise_inputs(fills, sizes, self.node.input.channels), "size": batch.sizes}
                own["anchors"] = np.stack([np.zeros_like(corners), corners], 1)
            else:
                own = {"corner": corners.astype("f4"), "extent": sizes.astype("f4"), "fill": fills}
            inputs |= {
                f"{number}.{name}": rows for name, rows in (own | {"chosen": chosen}).items()
            }
        return inputs

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        for own in map(inputs.within, range(self.op.count)):
            images = own.where("chosen", images, functools.partial(self._erase, own))
        return images

    def _erase(self, inputs: Inputs, images: DataNode) -> DataNode:
        if self.op.fill == "random":
            noise = _noise_from(inputs)
            return fn.multi_paste(
                images, noise, out_anchors=inputs["anchors"], output_size=inputs["size"]
            )
        fill = inputs["fill"] if self.op.fill == "colour" else self.op.fill
        corner, extent = inputs["corner"], inputs["extent"]
        return fn.erase(images, anchor=corner, shape=extent, axis_names="HW", fill_value=fill)


class MixUpStage(Stage[ops.MixUp]):
    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        share = self.op.draw(batch.random_for(self.node), batch.sizes)
        return {"partner": _partners(batch, share), "own": share, "other": 1 - share}

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        partners = fn.permute_batch(images, indices=inputs["partner"])
        return images * inputs.on_device("own") + partners * inputs.on_device("other")


class CutMixStage(Stage[ops.CutMix]):
    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        corners, sizes = self.op.draw(batch.random_for(self.node), batch.sizes)
        partners = _partners(batch, 1 - sizes.prod(1) / batch.sizes.prod(1))
        return {
            "chosen": sizes.all(1),
            "ids": np.stack([np.arange(len(sizes)), partners], 1),
            "anchors": np.stack([np.zeros_like(corners), corners], 1),
            "extents": np.stack([batch.sizes, sizes], 1),
        }

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        def paste(chosen: DataNode) -> DataNode:
            anchors = {"in_anchors": inputs["anchors"], "out_anchors": inputs["anchors"]}
            ids, extents, size = inputs["ids"], inputs["extents"], self.node.input.size
            return fn.multi_paste(chosen, in_ids=ids, shapes=extents, output_size=size, **anchors)

        return inputs.where("chosen", images, paste)


class NoiseStage(Stage[ops.Noise]):
    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        starts = self.op.draw(batch.random_for(self.node), batch.sizes)
        return _noise_inputs(starts, batch.sizes, self.node.input.channels)

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        white = 1.0 if self.node.input.is_float else 255.0
        noisy = images + (_noise_from(inputs) * (self.op.sigma * white) + self.op.mean * white)
        if not self.node.input.is_float:
            return kernels.to_bytes(noisy)
        return math.clamp(noisy, 0.0, 1.0) if self.op.clip else noisy


def warp_input(matrices: np.ndarray) -> np.ndarray:
    return (matrices + _TIE_BREAK).astype(np.float32)


def warp(
    images: DataNode,
    inputs: Inputs,
    interpolation: str,
    fill: Sequence[float],
    size: DataNode | None = None,
) -> DataNode:
    # Unlike `warp_affine`, this has bicubic filtering and a fill for each channel, and on the
    # CPU its bilinear filtering is ten times as fast.
    kind, _ = FILTERS[interpolation]
    return fn.experimental.warp_perspective(
        images, matrix=inputs["matrix"], interp_type=kind, fill_value=fill, size=size
    )


def _partners(batch: BatchParams, shares: np.ndarray) -> np.ndarray:
    """The image that each is mixed with. Also notes the share, from which labels are mixed."""
    if batch.active[0]:
        batch.mix_shares.append(float(shares[0]))
    return np.roll(np.arange(len(shares)), batch.clip_length)


def _noise_inputs(starts: np.ndarray, sizes: np.ndarray, channels: int) -> dict[str, np.ndarray]:
    lengths = sizes[:, 0] * sizes[:, 1] * channels
    noise = _noise(int(lengths.max()) // ops.NOISE_STARTS + 2)
    return {
        "start": starts,
        "end": starts + lengths,
        "shape": np.column_stack([sizes, np.full(len(sizes), channels)]),
        "noise": np.broadcast_to(noise, (len(sizes), len(noise))),
    }


def _noise_from(inputs: Inputs) -> DataNode:
    noise = inputs.builder.to_device(inputs["noise"][inputs["start"] : inputs["end"]])
    return fn.reshape(noise, shape=inputs["shape"], layout="HWC")


@functools.lru_cache(maxsize=2)
def _noise(blocks: int) -> np.ndarray:
    """One fixed sequence, since the host could not draw noise fast enough for each batch.

    A longer sequence starts with the same numbers.
    """
    return np.random.RandomState(0).standard_normal(blocks * ops.NOISE_STARTS).astype(np.float32)
