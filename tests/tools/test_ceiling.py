"""The host's ceiling runs the GPU's own graph, on tiny images."""

from collections import Counter

import pytest

from dali_pipes import transforms as T
from dali_pipes.graph import dali_internals
from dali_pipes.graph.backends.gpu import GpuBackend
from dali_pipes.graph.pipeline import PipelineSize
from dali_pipes.graph.stage_runner import StageRunner
from dali_pipes.tools.profiling.ceiling import host_costs
from dali_pipes.tools.profiling.loops import Loop
from dali_pipes.tools.profiling.tiny_graph import with_tiny_images
from dali_pipes.wrappers.compiler import compile_recipe
from tests import native
from tests.helpers import loader
from tests.recipes import FOLLOWING, JOINT, MIXING, POSE, RECIPES

#: These decode the images and masks, or stand in for that.
NOT_COMPARED = ("decoders", "ExternalSource", "Slice", "Cast", "Arithmetic", "Reinterpret")
#: A Custom transform's operators are left out on purpose.
WITHOUT_CUSTOM = [name for name in RECIPES | MIXING if name != "choice"]


def operators(compiled):
    pipeline, _ = compiled.define(4, 1, None)
    names = (operator["name"] for operator in dali_internals.operators(pipeline))
    return Counter(name for name in names if not any(part in name for part in NOT_COMPARED))


def check(store, **options):
    with Loop(loader(store, 4, train=True, **options), 1) as loop:
        backend = GpuBackend(device="cpu", uses_kernel=True)
        compiled = compile_recipe(store.source, loop.config.recipe, backend).pipeline
        tiny = with_tiny_images(compiled)
        assert operators(tiny) == operators(compiled)
        plan, runner = (
            tiny.plan(next(loop.unread())),
            StageRunner.for_whole(tiny, PipelineSize(4, 1, None)),
        )
        runner.feed(plan)
        assert all(output.shape()[0].count(8) >= 2 for output in runner.run([]))
        runner.close()


@pytest.mark.parametrize("name", WITHOUT_CUSTOM)
def test_the_tiny_graph_has_the_same_operators(jpegs, name):
    check(jpegs, transforms=(RECIPES | MIXING)[name])


@pytest.mark.parametrize("recipe", [*JOINT.values(), POSE], ids=[*JOINT, "pose"])
def test_also_with_masks_and_partners(scenes, recipe):
    keypoints = {"target": "objects", "target_keys": "keypoints"}
    check(scenes, transforms=recipe, **(keypoints if recipe is POSE else {}))


@pytest.mark.parametrize("name", FOLLOWING)
def test_also_with_further_fields(stores, name):
    target = ("large", "flow", "pixel_mask")
    check(native.rasters(stores / "rasters"), transforms=FOLLOWING[name], target=target)


def test_the_executors_time_lowers_the_ceiling(jpegs, monkeypatch, clock):
    run = StageRunner.run
    monkeypatch.setattr(StageRunner, "run", lambda *given: (clock(0.4), run(*given))[1])
    with Loop(loader(jpegs, 4, transforms=T.RandAugment(), drop_last=True), 1) as loop:
        costs = host_costs(loop.config, loop.unread(), 3)
    assert costs.ceiling == pytest.approx(10, rel=0.01)
    assert costs.python < 0.001
