"""A recipe compiles without a loader, and a loader compiles it once."""

import pytest

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.graph.backends.cpu import CpuBackend
from dali_pipes.graph.backends.gpu import GpuBackend
from dali_pipes.wrappers import compiler
from dali_pipes.wrappers.compiler import compile_recipe
from dali_pipes.wrappers.recipe import Recipe
from dali_pipes.wrappers.runtime.targets import Targets
from tests.helpers import epoch


def recipe_for(store, *transforms):
    return Recipe(transforms, Targets(store.source, None, None, None))


@pytest.mark.parametrize("backend", [CpuBackend, GpuBackend])
def test_a_recipe_compiles_without_a_loader(jpegs, backend):
    recipe = recipe_for(jpegs, T.RandomResizedCrop(16), T.MixUp())
    compiled = compile_recipe(jpegs.source, recipe, backend())
    assert compiled.can_mix
    assert compiled.pipeline.backend.device == backend().device


def test_the_compiler_refuses_a_recipe_that_does_not_fit(jpegs):
    recipe = recipe_for(jpegs, T.Normalize([0.1, 0.2], [0.3, 0.4]))
    with pytest.raises(dp.OptionError, match="Normalize"):
        compile_recipe(jpegs.source, recipe, CpuBackend())


def test_a_loader_lowers_its_recipe_once(jpegs, monkeypatch):
    calls, lower = [], compiler.lower

    def counted(*arguments):
        calls.append(arguments)
        return lower(*arguments)

    monkeypatch.setattr(compiler, "lower", counted)
    assert epoch(jpegs, train=True, transforms=[T.RandomResizedCrop(16)])
    assert len(calls) == 1
