"""What `explain` says of every GPU graph, which needs no GPU."""

import json

import numpy as np
import pytest
import torch
from nvidia.dali import Pipeline, backend, fn

import dali_pipes as dp
from benchmarks.host_ceiling import RECIPES as USUAL
from dali_pipes import transforms as T
from dali_pipes.graph import dali_internals
from dali_pipes.transforms.compat.recipes import translated
from tests import clips, native
from tests.helpers import for_gpu, loader, noise, python, said
from tests.recipes import FOLLOWING, INSTANCES, JOINT, MIXING, POSE, RECIPES

REGISTERED = {
    "cpu": set(backend.RegisteredCPUOps()),
    "gpu": {*backend.RegisteredGPUOps(), "PixelProgramKernel"},
    "mixed": set(backend.RegisteredMixedOps()),
}
#: What may run on the host: feeding, taking stacked arguments apart, and routing them.
HOST = {"ExternalSource", "_TensorSubscript", "_conditional__Split", "PerFrame", "Reinterpret"}


def checked(operators):
    """The operators, after checking that all pixel work is on the GPU. PNGs of ids are excused."""
    devices = {output: op["device"] for op in operators for output in op["outputs"]}
    id_files = {name for name in devices if name.endswith(":files")}
    for op in operators:
        if op["name"] == "_conditional__Split" and op["inputs"][0] in id_files:
            id_files |= set(op["outputs"])
        assert op["name"] in REGISTERED[op["device"]], f"{op['name']} has no {op['device']} form"
        assert op["name"] != "MultiPaste", "it reads out of bounds at some widths"
        if op["device"] == "cpu":
            decodes_ids = op["inputs"] and op["inputs"][0] in id_files
            assert op["name"] in HOST or decodes_ids, f"{op['name']} runs on the CPU"
            assert all(devices[name] == "cpu" for name in op["inputs"]), "a copy back"
    return operators


def on_gpu(store, **options):
    made = loader(store, **options)
    pipeline, _ = for_gpu(made).define(4, 1, None)
    assert pipeline.serialize()  # which checks each operator's arguments and inputs
    assert {node.device for node in pipeline._graph_outputs} == {"gpu"}
    return checked(dp.explain(made, device="cuda").to_dict()["operators"])


@pytest.fixture(params=["kernel", "operators"])
def path(request, monkeypatch):
    monkeypatch.setenv("DALI_PIPES_GPU_PATH", request.param)
    return request.param


def names(operators, *devices):
    return [op["name"] for op in operators if op["device"] in devices]


@pytest.fixture(scope="module")
def raw(stores):
    return dp.convert(
        [(noise(70, 80 + i), 0) for i in range(2)], out=stores / "raw", encoding="raw"
    )


@pytest.mark.parametrize("name", RECIPES | MIXING)
def test_every_recipe_stays_on_the_gpu(jpegs, tiny, raw, name, path):
    for store in (jpegs, tiny, raw):
        for mode in ("RGB", "L"):
            found = on_gpu(store, transforms=(RECIPES | MIXING)[name], mode=mode)
            assert len(names(found, "mixed")) == (store is jpegs)


@pytest.mark.parametrize("name", JOINT)
def test_masks_decode_on_the_cpu_and_move_on_the_gpu(scenes, name, path):
    found = on_gpu(scenes, transforms=JOINT[name], target_keys=["masks"])
    decoders = sorted(op["device"] for op in found if "decoders" in op["name"])
    assert decoders == sorted(["mixed", "cpu", "cpu"] * (4 if name == "mosaic" else 1))


@pytest.mark.parametrize("name", INSTANCES)
def test_instances_are_pasted_and_blended_on_the_gpu(scenes, name, path):
    options = {"target": "objects", "target_keys": ["masks", "keypoints"], "box_format": "xywhr"}
    found, _ = said(on_gpu, scenes, transforms=INSTANCES[name], **options)
    assert ("reductions__Max" in names(found, "gpu")) == (name != "tiles")


def test_objects_and_pairs_are_cut_and_recoloured_on_the_gpu(scenes, tmp_path, path):
    recipe = [T.Resize((32, 24)), T.RandomRotation(40), T.OnAllImages([T.ColorJitter(0.4, 0.4)])]
    assert "decoders__ImageSlice" in names(on_gpu(scenes.per_object(), transforms=recipe), "mixed")
    made = loader(native.rasters(tmp_path / "store"), transforms=recipe, target="twin")
    assert not for_gpu(made).rasters["twin"].kernel_stages
    checked(dp.explain(made, device="cuda").to_dict()["operators"])


@pytest.mark.parametrize(
    ("codec", "height", "device"),
    [("jpeg", 48, "mixed"), ("vp9", 128, "mixed"), ("vp9", 126, "cpu")],
)
def test_video_decodes_on_the_gpu_where_its_decoder_can(tmp_path, codec, height, device):
    clips.write_video(tmp_path / "a/v.mp4", clips.numbered(3, height, 160))
    made = loader(dp.convert("video-folder", tmp_path, codec=codec), transforms=RECIPES["train"])
    found = dp.explain(made, "cuda").operators
    assert [op["device"] for op in found if "decoders" in op["name"]] == [device]
    rest = checked([op for op in found if (op["name"], op["device"]) != ("decoders__Video", "cpu")])
    assert ("ExternalSource" in names(rest, "gpu")) == (height == 128)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize(
    "recipe",
    [[T.RandomResizedCrop(24), T.RandomHorizontalFlip()], [T.Resize(28), T.CenterCrop(24)]],
)
def test_a_usual_recipe_is_three_operators_and_decodes_only_its_crop(jpegs, recipe, dtype):
    found = on_gpu(jpegs, transforms=recipe, dtype=dtype, channels_last=True)
    assert names(found, "mixed", "gpu") == ["decoders__ImageSlice", "Resize", "CropMirrorNormalize"]


@pytest.mark.parametrize(
    ("regions", "name"), [(True, "decoders__ImageSlice"), (False, "decoders__Image")]
)
def test_a_region_is_never_decoded_with_fancy_upsampling(jpegs, regions, name):
    options = {"region_decoding": regions, "hw_decoder_load": 0.9}
    (decoder,) = (
        op
        for op in on_gpu(jpegs, transforms=RECIPES["train"], **options)
        if op["device"] == "mixed"
    )
    assert (decoder["name"], decoder["arguments"]["hw_decoder_load"]) == (name, 0.9)
    assert decoder["arguments"]["jpeg_fancy_upsampling"] is not regions


@pytest.mark.parametrize("name", USUAL)
def test_the_usual_recipes_have_few_inputs(photos, name, path):
    graph = dp.explain(loader(photos, transforms=USUAL[name]), "cuda").to_dict()
    assert len(graph["inputs"]) <= (20 if "SimCLR" in name else 10)
    assert "ColorJitter" not in name or len(names(graph["operators"], "gpu", "mixed")) <= 60


@pytest.mark.parametrize(
    ("name", "most", "kernels"),
    [
        ("with RandAugment", 12, 1),
        ("timm's RandAugment and erasing", 12, 1),
        ("SimCLR, two views", 24, 2),
        ("AugMix, three views", 24, 2),
    ],
)
def test_heavy_recipes_are_few_operators_and_upload_only_their_programs(
    photos, name, most, kernels
):
    graph = dp.explain(loader(photos, transforms=USUAL[name]), "cuda")
    found = [op for op in graph.operators if op["name"] == "PixelProgramKernel"]
    assert (len(graph.operators) <= most, len(found)) == (True, kernels)
    made = {output for op in graph.operators for output in op["outputs"]}
    assert all(op["inputs"][0] in made for op in found)
    assert graph.uploads == [op["inputs"][1] for op in found]
    assert f"Uploaded for each batch: {graph.uploads[0]}" in str(graph)


def test_uploads_are_listed_and_the_kernel_needs_none_for_noise(jpegs, tiny, path):
    assert dp.explain(loader(jpegs, transforms=RECIPES["train"]), "cuda").uploads == []
    assert dp.explain(loader(tiny), "cuda").uploads == ["images"]
    assert dp.explain(loader(tiny, transforms=T.GaussianNoise())).uploads == []
    graph = dp.explain(loader(jpegs, transforms=[T.Resize((9, 9)), T.GaussianNoise()]), "cuda")
    (upload,) = graph.uploads
    assert upload.endswith("programs") == (path == "kernel")


def test_what_the_kernel_does_not_take_stays_with_dalis_operators(jpegs):
    def kernels(*recipe):
        found = on_gpu(jpegs, transforms=recipe)
        return [op["arguments"]["transforms"] for op in found if "Kernel" in op["name"]]

    crop, invert = T.RandomResizedCrop(9), T.RandomInvert()
    assert kernels(invert) == kernels(invert, crop) == kernels(crop, invert, T.JPEG(50)) == []
    assert kernels(crop, T.JPEG(50), invert) == [["RandomInvert", "to float32"]]
    assert kernels(invert, T.PadToBatch(), T.GaussianNoise()) == [["GaussianNoise", "to float32"]]
    assert kernels(T.PadToBatch(), T.RandomApply([invert])) == []  # which gives lists
    assert kernels(crop, invert, T.Views([], [])) == [["RandomInvert", "to float32"]] * 2


@pytest.mark.parametrize(("batch_size", "scale"), [(8, 1), (8192, 0.418)])
def test_the_decoder_prepares_for_the_largest_image_within_a_budget(photos, batch_size, scale):
    (decoder,) = (op for op in on_gpu(photos, batch_size=batch_size) if op["device"] == "mixed")
    hints = [decoder["arguments"][f"preallocate_{side}_hint"] for side in ("height", "width")]
    assert hints == pytest.approx([500 * scale] * 2, abs=1)


def test_explain_prints_a_table_and_gives_json(jpegs):
    made = loader(jpegs, transforms=RECIPES["train"])
    lines = [line.split() for line in str(dp.explain(made, "cuda:7")).splitlines()]
    assert ["Resize", "gpu", "size=[24,", "24],"] in [line[:4] for line in lines]
    own = json.loads(json.dumps(dp.explain(made).to_dict()))
    assert (own["device"], own["inputs"][0]) == ("cpu", "images")
    assert names(own["operators"], "gpu", "mixed") == []
    printed = python("-m", "dali_pipes", "explain", jpegs.path, "--json").stdout
    assert names(json.loads(printed)["operators"], "mixed") == ["decoders__ImageSlice"]
    for arguments, message in (([made, "tpu"], "device is 'tpu'"), ([jpegs], "not a Store")):
        with pytest.raises(dp.DaliPipesError, match=message):
            dp.explain(*arguments)


def test_the_check_notices_a_forgotten_mixed_decoder():
    with Pipeline(1, 1, None) as pipeline:
        pipeline.set_outputs(fn.decoders.image(fn.external_source(name="x")).gpu())
    with pytest.raises(AssertionError, match="runs on the CPU"):
        checked(list(dali_internals.operators(pipeline)))


def test_the_recipes_cover_every_transform():
    def inside(transforms):
        for transform in transforms:
            yield transform
            recipes = [recipe for _, recipe in getattr(transform, "branches", list)()]
            recipes += transform.transforms if isinstance(transform, T.RandomOrder) else []
            for recipe in [*recipes, *getattr(transform, "views", ())]:
                yield from inside(recipe)

    used = {
        cls.__name__
        for recipe in [
            *(RECIPES | MIXING).values(),
            *JOINT.values(),
            *FOLLOWING.values(),
            *INSTANCES.values(),
            POSE,
        ]
        for transform in inside(translated(recipe, "float32"))
        for cls in type(transform).__mro__
    }
    assert set(T.__all__) - used == {"from_timm", "Python"}


@pytest.mark.parametrize("name", FOLLOWING)
def test_further_images_and_dense_fields_stay_on_the_gpu(stores, name):
    store, dense = native.rasters(stores / "rasters"), {"image": "dense"}
    target = ("twin", "large", "where", "flow", "geometry", "pixel_mask")
    found = on_gpu(store, transforms=FOLLOWING[name], target=target)
    assert len(names(found, "mixed")) == 3
    bands = dp.convert([(np.ones((30, 40, 13), np.uint16), 0)], out=stores / "bands", fields=dense)
    found = on_gpu(bands, transforms=FOLLOWING[name])
    assert not any("WarpPerspective" in name for name in names(found, "gpu")), "4 channels at most"


def test_a_blend_of_mosaics_stays_on_the_gpu(scenes):
    found = on_gpu(scenes, transforms=POSE, target="objects", target_keys="keypoints")
    assert names(found, "mixed") == ["decoders__ImageSlice"] * 8
