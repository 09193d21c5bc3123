"""Every GPU graph is defined, serialized and walked, which needs no GPU."""

import pytest
import torch
from nvidia.dali import Pipeline, backend, fn

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.graph import vp9
from tests.helpers import loader, noise
from tests.recipes import JOINT, MIXING, RECIPES

REGISTERED = {
    "cpu": set(backend.RegisteredCPUOps()),
    "gpu": set(backend.RegisteredGPUOps()),
    "mixed": set(backend.RegisteredMixedOps()),
}
#: What may run on the host: feeding, and routing fed arguments into branches.
HOST = {"ExternalSource", "_conditional__Split", "PerFrame", "Reinterpret"}


def operators(pipeline):
    """The (name, device) of each operator, after checking that all pixel work is on the GPU."""
    assert pipeline.serialize()
    found = []
    for operator in pipeline._ops:
        name, device = type(operator._op).__name__, operator._op.device
        name = getattr(operator._op, "schema_name", name)
        assert name in REGISTERED[device], f"{name} has no {device} form"
        if device == "cpu":
            assert name in HOST, f"{name} runs on the CPU"
            assert all(node.device == "cpu" for node in operator.inputs), "a copy back"
        found.append((name, device))
    assert {node.device for node in pipeline._graph_outputs} == {"gpu"}
    return found


def gpu_graph(store, **options):
    return loader(store, **options)._program.pipeline(4, 1, gpu=True, device_id=None)[0]


@pytest.fixture(scope="module")
def raw(stores):
    return dp.convert(
        [(noise(70, 80 + i), 0) for i in range(2)], out=stores / "raw", encoding="raw"
    )


@pytest.mark.parametrize("name", RECIPES | MIXING)
def test_every_recipe_stays_on_the_gpu(jpegs, tiny, raw, name):
    for store in (jpegs, tiny, raw):
        for mode in ("RGB", "L"):
            found = operators(gpu_graph(store, transforms=(RECIPES | MIXING)[name], mode=mode))
            assert sum(device == "mixed" for _, device in found) == (store is jpegs)


@pytest.mark.parametrize("name", JOINT)
def test_masks_stay_on_the_gpu(scenes, name):
    found = operators(gpu_graph(scenes, transforms=JOINT[name], target_keys=["masks"]))
    assert sum(device == "mixed" for _, device in found) == 3


def test_video_stays_on_the_gpu(videos):
    found = operators(gpu_graph(videos, transforms=RECIPES["train"]))
    if videos._manifest.images.storage == "vp9":
        assert ("ExternalSource", "gpu") in found
        found = operators(vp9.pipeline(2, 1, gpu=True, device_id=None))
    assert sum(device == "mixed" for _, device in found) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize(
    "recipe",
    [[T.RandomResizedCrop(24), T.RandomHorizontalFlip()], [T.Resize(28), T.CenterCrop(24)]],
)
def test_a_usual_recipe_is_three_operators_and_decodes_only_its_crop(jpegs, recipe, dtype):
    found = operators(gpu_graph(jpegs, transforms=recipe, dtype=dtype, channels_last=True))
    assert [pair for pair in found if pair[1] != "cpu"] == [
        ("decoders__ImageSlice", "mixed"),
        ("Resize", "gpu"),
        ("CropMirrorNormalize", "gpu"),
    ]


def test_the_check_notices_a_forgotten_mixed_decoder():
    with Pipeline(1, 1, None) as pipeline:
        pipeline.set_outputs(fn.decoders.image(fn.external_source(name="x")).gpu())
    with pytest.raises(AssertionError, match="runs on the CPU"):
        operators(pipeline)


def test_the_recipes_cover_every_transform():
    from dali_pipes.transforms.containers import flattened
    from dali_pipes.transforms.translate import translated

    used = {
        cls.__name__
        for recipe in [*(RECIPES | MIXING).values(), *JOINT.values()]
        for transform in flattened(translated(recipe, "float32"))
        for cls in type(transform).__mro__
    }
    assert set(T.__all__) - used == {"from_timm"}
