"""The stages that are a few operators, the same on both devices."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph import draws
from dali_pipes.graph.backends import kernels
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.programs import steps
from dali_pipes.graph.stage import BatchParams, Plan, Stage
from dali_pipes.ir import Node, OpType, ops


class Filter(NamedTuple):
    dali_type: types.DALIInterpType
    #: How many pixels it reaches on each side.
    radius: int


FILTERS = {
    "nearest": Filter(types.INTERP_NN, 1),
    "bilinear": Filter(types.INTERP_LINEAR, 1),
    "bicubic": Filter(types.INTERP_CUBIC, 2),
    "lanczos": Filter(types.INTERP_LANCZOS3, 3),
}
_TYPES = {"float32": types.FLOAT, "float16": types.FLOAT16, "uint8": types.UINT8}


class _Packable(Stage[OpType]):
    @classmethod
    def can_pack(cls, node: Node) -> bool:
        return True


class TransposeStage(_Packable[ops.Transpose]):
    def plan(self, batch: BatchParams) -> Plan:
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
    def emit(self, images: DataNode, inputs: Inputs, mirror: DataNode | None = None) -> DataNode:
        mean, std = draws.mean_and_std(self.node).tolist()
        layout = "HWC" if self.op.channels_last else "CHW"
        if self.packed:
            layout = "F" + layout
        output = {"dtype": _TYPES[self.op.dtype], "output_layout": layout}
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=mirror, **output)


class WarpStage(Stage[ops.Warp]):
    def plan(self, batch: BatchParams) -> Plan:
        matrices, batch.sizes = self.op.draw(batch.random_for(self.node), batch.sizes)
        if batch.coordinates:
            batch.coordinates.move(np.linalg.inv(matrices), batch.active)
            batch.coordinates.clip(batch.sizes, batch.active)
        return self._inputs(matrices, batch.sizes)

    def _inputs(self, matrices: np.ndarray, sizes: np.ndarray) -> Plan:
        rows = 2 if self.node.input.dense else 3
        return {"matrix": draws.warp_matrices(matrices)[:, :rows], "size": sizes.astype(np.float32)}

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        if self.node.input.dense:  # only this operator takes any number of channels
            return fn.warp_affine(
                images,
                matrix=inputs["matrix"],
                size=inputs["size"],
                interp_type=FILTERS[self.op.interpolation].dali_type,
                fill_value=self.op.fill[0],
            )
        return warp(images, inputs, self.op.interpolation, self.op.fill, inputs["size"])

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        return warp(ids, inputs, "nearest", [fill], inputs["size"])


class BlurStage(Stage[ops.Blur]):
    def plan(self, batch: BatchParams) -> Plan:
        return kernels.separable_inputs(*self.op.draw(batch.random_for(self.node), batch.sizes))

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        return kernels.separable(images, inputs, "reflect_101")


class EraseStage(Stage[ops.Erase]):
    def plan(self, batch: BatchParams) -> Plan:
        inputs: Plan = {}
        drawn = self.op.draw(batch.random_for(self.node), batch.sizes)
        for number, (chosen, corners, sizes, fills) in enumerate(drawn):
            if self.op.fill == "random":
                box = _noise_inputs(fills, sizes, self.node.input.channels)
                box |= kernels.paste_inputs(corners, sizes, batch.sizes)
            else:
                box = {"corner": corners.astype("f4"), "extent": sizes.astype("f4"), "fill": fills}
            box["chosen"] = chosen
            inputs |= {f"{number}.{name}": rows for name, rows in box.items()}
        return inputs

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        for number in range(self.op.count):
            box_inputs = inputs.within(number)
            images = box_inputs.where("chosen", images, functools.partial(self._erase, box_inputs))
        return images

    def _erase(self, inputs: Inputs, images: DataNode) -> DataNode:
        if self.op.fill == "random":
            return kernels.paste(images, _noise_from(inputs), inputs)
        fill = inputs["fill"] if self.op.fill == "colour" else self.op.fill
        corner, extent = inputs["corner"], inputs["extent"]
        return fn.erase(images, anchor=corner, shape=extent, axis_names="HW", fill_value=fill)


class MixUpStage(Stage[ops.MixUp]):
    def plan(self, batch: BatchParams) -> Plan:
        share = draws.mixup_shares(self.node, batch)
        return {
            "partner": draws.mixing_partners(batch),
            "share": share,
            "partners_share": 1 - share,
        }

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        partners = fn.permute_batch(images, indices=inputs["partner"])
        return images * inputs.on_device("share") + partners * inputs.on_device("partners_share")


class CutMixStage(Stage[ops.CutMix]):
    def plan(self, batch: BatchParams) -> Plan:
        corners, sizes = draws.cutmix_boxes(self.node, batch)
        return {
            **kernels.paste_inputs(corners, sizes, batch.sizes),
            "chosen": sizes.all(1),
            "partner": draws.mixing_partners(batch),
            "box_start": corners,
            "box_shape": sizes,
        }

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        def paste(chosen: DataNode) -> DataNode:
            partners = fn.permute_batch(chosen, indices=inputs["partner"])
            box = {"start": inputs["box_start"], "shape": inputs["box_shape"], "axes": [0, 1]}
            return kernels.paste(chosen, fn.slice(partners, **box), inputs)

        return inputs.where("chosen", images, paste)


class NoiseStage(Stage[ops.Noise]):
    def plan(self, batch: BatchParams) -> Plan:
        starts = self.op.draw(batch.random_for(self.node), batch.sizes)
        return _noise_inputs(starts, batch.sizes, self.node.input.channels)

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        white = 1.0 if self.node.input.is_float else 255.0
        noisy = images + (_noise_from(inputs) * (self.op.sigma * white) + self.op.mean * white)
        if not self.node.input.is_float:
            return kernels.to_bytes(noisy)
        return math.clamp(noisy, 0.0, 1.0) if self.op.clip else noisy


def warp(
    images: DataNode,
    inputs: Inputs,
    interpolation: str,
    fill: Sequence[float],
    size: DataNode | None = None,
) -> DataNode:
    # Unlike `warp_affine`, this has bicubic filtering and a fill for each channel, and on the
    # CPU its bilinear filtering is ten times as fast.
    interp_type = FILTERS[interpolation].dali_type
    return fn.experimental.warp_perspective(
        images, matrix=inputs["matrix"], interp_type=interp_type, fill_value=fill, size=size
    )


def _noise_inputs(starts: np.ndarray, sizes: np.ndarray, channels: int) -> dict[str, np.ndarray]:
    lengths = sizes[:, 0] * sizes[:, 1] * channels
    noise = steps.noise(steps.noise_length(int(lengths.max())))
    return {
        "start": starts,
        "end": starts + lengths,
        "shape": np.column_stack([sizes, np.full(len(sizes), channels)]),
        "noise": np.broadcast_to(noise, (len(sizes), len(noise))),
    }


def _noise_from(inputs: Inputs) -> DataNode:
    noise = inputs.builder.to_device(inputs["noise"][inputs["start"] : inputs["end"]])
    return fn.reshape(noise, shape=inputs["shape"], layout="HWC")
