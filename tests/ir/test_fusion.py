"""Lowering and fusing, which need neither a store nor DALI."""

import pytest

from dali_pipes import transforms as T
from dali_pipes.ir import ops
from dali_pipes.ir.fusion import FusedGeometry, fuse
from dali_pipes.ir.spec import ImageSpec
from dali_pipes.transforms.lowering import lower
from tests.helpers import python

CROP, FLIP, NORMALIZE = T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.Normalize([0], [1])


def lowered(*transforms):
    return lower(transforms, ImageSpec(3, None, (20, 20)), False, 3, ops.Normalize(), {})


def outline(nodes):
    def name(op):
        if isinstance(op, FusedGeometry):
            return " ".join(name(step.op) for step in op.steps)
        return type(op).__name__

    return [name(node.op) for node in nodes]


@pytest.mark.parametrize(
    ("transforms", "expected", "region"),
    [
        ([CROP, FLIP, NORMALIZE], ["Crop Resize Flip Normalize"], True),
        ([T.Resize(9), T.CenterCrop(8)], ["Resize Crop Normalize"], True),
        ([T.RandomCrop(8, 2), FLIP], ["Pad Crop Flip Normalize"], False),
        ([T.CenterCrop(8), T.Pad(1)], ["Crop", "Pad Normalize"], True),
        ([T.Resize(9), CROP], ["Resize Crop", "Resize Normalize"], True),
        ([FLIP, T.RandAugment(), CROP], ["Flip", "Adjust", "Crop Resize Normalize"], False),
        ([CROP, T.MixUp(), FLIP], ["Crop Resize Normalize", "MixUp", "Flip Normalize"], True),
    ],
)
def test_what_fuses(transforms, expected, region):
    graph = lowered(*transforms)
    before, fused = repr(graph), fuse(graph, decode_regions=True)
    assert (outline(fused.trunk), fused.trunk[0].op.decodes_region) == (expected, region)
    assert not fuse(graph, decode_regions=False).trunk[0].op.decodes_region
    assert (fused.outputs, repr(graph)) == (graph.outputs, before)


def test_views_and_branches_fuse_inside_and_never_across():
    graph = fuse(lowered(T.RandomApply([CROP, FLIP]), T.Views([], [CROP]), FLIP), True)
    assert [outline(branch) for branch in graph.trunk[0].op.branches] == [["Crop Resize Flip"], []]
    assert list(map(outline, graph.views)) == [["Flip Normalize"], ["Crop Resize Flip Normalize"]]


def test_transforms_import_neither_dali_nor_torch():
    code = "import sys, dali_pipes.transforms; print({'nvidia.dali', 'torch'} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "set()"
