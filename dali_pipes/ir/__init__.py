"""The few operations to which all transforms are lowered, and the pass that fuses them."""

from dali_pipes.ir.following import following
from dali_pipes.ir.fusion import FusedGeometry, fuse, region_of
from dali_pipes.ir.joins import Joined, with_partners
from dali_pipes.ir.nodes import Choice, Node, OpGraph, OpType, output_of, walk, without
from dali_pipes.ir.spec import ImageSpec
