"""The few operations to which all transforms are lowered, and the passes that rewrite them."""

from dali_pipes.ir.fusion import FusedGeometry, fuse, region_of
from dali_pipes.ir.joins import Joined, with_partners
from dali_pipes.ir.nodes import Choice, Node, OpGraph, OpType, output_of, walk, without
from dali_pipes.ir.programs import PixelProgram, fits_program, with_last_programs, with_programs
from dali_pipes.ir.rasters import graph_for_raster
from dali_pipes.ir.spec import ImageSpec
