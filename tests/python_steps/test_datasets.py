"""A loader takes a torch dataset as it is."""

import random
from pathlib import Path

import albumentations as A
import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import ConcatDataset, DataLoader, Subset, WeightedRandomSampler
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import dali_pipes as dp
from dali_pipes import transforms as T
from tests import native
from tests.helpers import encoded, epoch, jpeg_files, loader, noise, samples_of, write
from tests.python_steps.test_targets import FLIP, assert_fits, upside_down
from tests.rehearsal import rehearse

COMPOSE = v1.Compose([v1.Resize(12), v1.CenterCrop(10), v1.ToTensor()])


class Items:
    def __init__(self, item, length=10):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return self.item(row)


def tensor(row):
    return torch.full((3, 4, 5), row / 10)


@pytest.mark.parametrize(
    "item",
    [
        tensor,
        lambda row: (tensor(row), row),
        lambda row: (tensor(row), row, f"name {row}", np.full(2, row / 3)),
        lambda row: {"id": row, "image": tensor(row), "extra": {"weight": 0.5 * row}},
        lambda row: {"pixel_values": tensor(row), "labels": row},
        lambda row: ([tensor(row), tensor(row)[:, :2]], row),
        lambda row: (tensor(row), tensor(row + 1), torch.full((4, 5), row, dtype=torch.uint8)),
    ],
)
def test_batches_have_the_form_that_a_dataloader_gives(item):
    def plain(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.tolist()
        if isinstance(value, dict):
            return [(key, plain(inner)) for key, inner in value.items()]
        return value if isinstance(value, str) else list(map(plain, value))

    assert plain(epoch(Items(item), 4)) == plain(list(DataLoader(Items(item), 4)))


IMAGES = {
    "path": lambda path: path,
    "text": str,
    "bytes": Path.read_bytes,
    "unread": Image.open,
    "pil": lambda path: Image.open(path).convert("RGB"),
    "array": lambda path: np.array(Image.open(path).convert("RGB")),
    "tensor": lambda path: v1.PILToTensor()(Image.open(path).convert("RGB")),
    "floats": lambda path: v1.ToTensor()(Image.open(path).convert("RGB")),
}


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("kind", IMAGES)
def test_any_kind_of_image_gives_what_its_store_would(tmp_path, kind, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        rehearse(monkeypatch)
    files = jpeg_files("a.jpg", "b.jpg", "c.jpg", "d.jpg", "e.jpg")
    files |= {"f.png": encoded(noise(31, 17), "PNG"), "g.jpg": encoded(noise(18, 30, 1))}
    write(tmp_path, files)
    paths = sorted(tmp_path.iterdir())
    options = {"train": True, "transforms": [T.RandomResizedCrop(9), T.RandomHorizontalFlip()]}
    expected = epoch(dp.convert([(path, row) for row, path in enumerate(paths)]), 3, **options)
    levels = 20 if kind == "floats" else 2.5  # DALI's resize repeats the border pixel
    with loader(Items(lambda row: (IMAGES[kind](paths[row]), row), 7), 3, **options) as made:
        torch.testing.assert_close(list(made), expected, atol=levels / 255, rtol=0)
        assert not made.stats.step_downs


def test_files_are_decoded_by_dali_and_opened_for_python(tmp_path):
    write(tmp_path, jpeg_files("a.jpg"))
    dataset = Items(lambda row: tmp_path / "a.jpg")
    graph = dp.explain(loader(dataset, transforms=[T.RandomResizedCrop(8)]), device="cuda")
    assert [op["device"] for op in graph.operators if "decoders" in op["name"]] == ["mixed"]
    assert epoch(dataset, transforms=[ImageOps.invert], mode="L")[0].shape == (8, 1, 20, 24)


def augmented(row):
    level = int(random.random() * 100 + np.random.rand() * 100 + torch.rand(1) * 50)
    return Image.new("L", (6, 6), level), row


def test_random_items_are_sharded_sampled_and_resumed_exactly():
    def by_row(made):
        return {int(row): image for batch in made for image, row in zip(*batch, strict=True)}

    dataset = Items(augmented, 20)
    with loader(dataset, 4, train=True) as made:
        next(iter(made))
        state, expected = made.state_dict(), by_row(made)
    assert expected[0].shape == (1, 6, 6) and len(torch.stack([*expected.values()]).unique()) > 12
    resumed = {}
    for rank in range(2):
        with loader(dataset, 2, train=True, rank=rank, world_size=2, num_workers=1) as made:
            made.load_state_dict(state)
            resumed |= by_row(made)
    assert len(resumed) == 16
    assert all(torch.equal(image, expected[row]) for row, image in resumed.items())

    sampler = WeightedRandomSampler([0] * 18 + [1, 1], 8)
    assert set(epoch(dataset, sampler=sampler)[0][1].tolist()) == {18, 19}
    with pytest.raises(dp.OptionError, match="store"):
        loader(Items(augmented, 21), train=True).load_state_dict(state)


@pytest.mark.parametrize("ballast", [0, 2**21])
def test_a_change_to_the_dataset_shows_in_the_next_pass(ballast):
    dataset = Items(lambda row: (tensor(row), dataset.epoch))
    dataset.ballast, dataset.epoch = bytes(ballast), 0
    with loader(dataset, 5) as made:
        for dataset.epoch in range(3):
            assert [labels.tolist() for _, labels in made] == [[dataset.epoch] * 5] * 2


def test_targets_can_be_chosen_transformed_and_mixed():
    dataset = Items(lambda row: (noise(8, 8, seed=row), row % 3, f"caption {row}"))
    _, (rows, names) = epoch(dataset, 2, target=("index", "filename"))[1]
    assert (rows.tolist(), names) == ([2, 3], ["Items#2", "Items#3"])
    assert epoch(dataset, 2, output={"x": "image", "y": "label"})[1]["y"].tolist() == [2, 0]
    assert epoch(dataset, 2, target_transform=lambda pair: pair[0] + 1)[0][1] == [1, 2]
    _, soft = epoch(dataset, transforms=[T.CutMix(num_classes=3)], target="label")[0]
    assert soft.shape == (8, 3) and soft.sum(1).tolist() == pytest.approx([1] * 8)
    with pytest.raises(dp.OptionError, match="num_classes"):
        epoch(dataset, transforms=[T.CutMix()], target="label")


def scene(row):
    image, (objects, mask) = native.scenes()[row]
    objects = {key: torch.as_tensor(value) for key, value in objects.items()}
    return image, objects | {"source": f"scene {row}"}, torch.from_numpy(mask.astype(np.int64))


@pytest.mark.parametrize(
    "recipe",
    [
        [],
        [FLIP, T.RandomCrop(30)],
        [A.VerticalFlip()],
        [upside_down, T.Resize((48, 48)), A.RandomCrop(40, 40)],
        [T.Mosaic(80), FLIP],
    ],
)
def test_masks_and_boxes_move_with_the_image(recipe):
    for images, all_objects, masks in epoch(Items(scene, 6), 3, transforms=recipe):
        for image, objects, mask in zip(images, all_objects, masks, strict=True):
            assert objects["source"] == f"scene {objects['image_id'] - 50}"
            assert_fits(image, objects, mask)


def test_targets_that_nothing_moves_come_as_they_were_given():
    normalized = {"boxes": torch.tensor([[0.5, 0.5, 0.1, 0.1]]), "labels": torch.tensor([3])}
    dataset = Items(lambda row: (noise(8, 8), normalized))
    _, targets = epoch(dataset, 2, transforms=[T.ColorJitter(0.4)])[0]
    torch.testing.assert_close(targets, [normalized] * 2)


def test_a_target_that_cannot_move_is_refused():
    dataset = Items(lambda row: (noise(16, 16), np.ones((16, 16), np.float32)))
    with pytest.raises(dp.OptionError, match="seems to cover its image"):
        loader(dataset, transforms=[T.RandomHorizontalFlip()])


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "photos", jpeg_files("a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg"))


class OwnFolder(ImageFolder):
    def __getitem__(self, row):
        return *super().__getitem__(row), row


@pytest.mark.parametrize(
    ("make", "is_converted"),
    [
        (lambda root: ImageFolder(root, COMPOSE, lambda label: label + 5), True),
        (lambda root: Subset(ImageFolder(root, COMPOSE), [3, 0, 1]), True),
        (lambda root: ConcatDataset([ImageFolder(root, COMPOSE)] * 2), True),
        (lambda root: ImageFolder(root, COMPOSE) + ImageFolder(root, COMPOSE, abs), False),
        (lambda root: ImageFolder(root, COMPOSE, loader=lambda path: Image.open(path)), False),
        (lambda root: OwnFolder(root, COMPOSE), False),
    ],
)
def test_known_datasets_are_converted_and_keep_their_transforms(folder, make, is_converted):
    dataset = make(folder)
    with loader(dataset, 3) as made:
        assert hasattr(made, "store") == is_converted and made.dataset is dataset
        expected = list(DataLoader(made.dataset, 3))
        torch.testing.assert_close(list(made), expected, atol=2 / 255, rtol=0)


def test_the_datasets_transform_is_followed_until_another_is_given(folder):
    dataset = ImageFolder(folder, COMPOSE)
    with loader(dataset) as made:
        dataset.transform = v1.Resize((7, 7))
        assert next(iter(made))[0].shape[-1] == 7
        made.set_transforms([T.Resize((5, 5))])
        dataset.transform = COMPOSE
        assert next(iter(made))[0].shape[-1] == 5
    assert epoch(dataset, transforms=[T.Resize((6, 6))])[0][0].shape[-1] == 6


def test_a_sampler_is_refused_where_conversion_has_shifted_the_rows(folder):
    write(folder, {"a/0.jpg": b"no image"})
    with pytest.warns(dp.DaliPipesWarning), pytest.raises(dp.OptionError, match=r"a/0\.jpg"):
        loader(ImageFolder(folder), sampler=[0, 1])


def test_a_hugging_face_dataset_is_live_if_it_has_a_transform(folder):
    paths = sorted(map(str, folder.rglob("*.jpg")))
    table = datasets.Dataset.from_dict({"image": paths, "label": [0, 0, 1, 1]})
    table = table.cast_column("image", datasets.Image())
    ((expected, _),) = epoch(table, transforms=COMPOSE)
    table.set_transform(lambda rows: rows | {"pixel_values": list(map(COMPOSE, rows["image"]))})
    (batch,) = epoch(table)
    torch.testing.assert_close(batch["pixel_values"], expected, atol=2 / 255, rtol=0)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (lambda row: "absent.jpg" if row == 5 else noise(8, 8), r"Items#5: absent\.jpg cannot be"),
        (lambda row: encoded()[: 700 if row == 5 else None], "Items#5: its image cannot be read"),
        (lambda row: (noise(8, 8), 1, 2)[: 2 if row == 5 else 3], "Items#5: .* of 2 targets"),
        (lambda row: None, "Items#0"),
    ],
)
def test_a_bad_item_is_named(item, message):
    with pytest.raises(dp.DaliPipesError, match=message):
        epoch(Items(item))


def test_an_iterable_dataset_is_sent_to_convert():
    with pytest.raises(dp.OptionError, match=r"dp\.convert"):
        loader(iter([]))


def test_convert_takes_the_same_items():
    image = noise(8, 8)
    assert dp.convert([image] * 2).labels.tolist() == [-1, -1]
    ((_, (label, weight)),) = samples_of(dp.convert([(image, 3, 0.5)]))
    assert (label, weight) == (3, 0.5)
    store = dp.convert([{"caption": "a cat", "image": image, "label": 2}])
    assert (store.column("caption").tolist(), store.labels.tolist()) == (["a cat"], [2])


def test_a_live_loader_can_be_profiled():
    report = dp.profile(loader(Items(augmented), 4, transforms=[T.Pad(1)]), batches=2)
    assert [stage.name for stage in report.stages if stage.kind == "python"] == [
        "Items.__getitem__"
    ]
