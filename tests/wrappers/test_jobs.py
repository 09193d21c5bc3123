"""Everyday training jobs, each from its files to its batches with the library's own calls."""

import csv
import json
import threading

import numpy as np
import pytest
import torch
from timm.data import Mixup
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

import dali_pipes as dp
from dali_pipes import transforms as T
from tests.helpers import encoded, epoch, jpeg_files, loader, noise, rows_of, tar_of, write

SIZES = [(16, 16), (12, 24), (24, 12)]


def ranks(store, world_size, state=None, **options):
    """Each rank's batches of one epoch."""
    every = []
    for rank in range(world_size):
        with dp.Loader(store, device="cpu", rank=rank, world_size=world_size, **options) as made:
            if state:
                made.load_state_dict(state)
            every.append(list(made))
            assert state or len(every[-1]) == len(made)
    return every


def state_after(steps, store, **options):
    with dp.Loader(store, device="cpu", rank=0, world_size=2, **options) as made:
        for _ in zip(range(steps), made, strict=False):
            pass
        return json.loads(json.dumps(made.state_dict()))


def in_turns(every):
    return [batch for step in zip(*every, strict=True) for batch in step]


def test_fine_tune_on_a_folder_without_splits_and_write_predictions(tmp_path):
    root = write(tmp_path / "pets", jpeg_files(*(f"{c}/{i}.jpg" for c in "ab" for i in range(10))))
    both = dp.loaders("folder", root, val_fraction=0.2, transforms=[T.Resize((8, 8))], device="cpu")
    train, val = both["train"].store, both["val"].store
    assert (train.class_counts().tolist(), val.class_counts().tolist()) == ([8, 8], [2, 2])
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
    for images, labels in both["train"]:
        torch.nn.functional.cross_entropy(model(images), labels).backward()
    with (tmp_path / "out.csv").open("w") as file:
        for images, names in epoch(val, transforms=[T.Resize((8, 8))], target="filename"):
            csv.writer(file).writerows(zip(names, model(images).argmax(1).tolist(), strict=True))
    written = [row[0] for row in csv.reader((tmp_path / "out.csv").open())]
    assert written == val.filenames() and not set(written) & set(train.filenames())
    assert len(dp.DataModule(train, val, batch_size=3, device="cpu").val_dataloader()) == 2
    with pytest.raises(dp.OptionError, match="validation would also see"):
        dp.DataModule(train, train, indices=[0])
    root.rename(tmp_path / "train")
    assert dp.loaders("folder", tmp_path, val_fraction=0.2)["val"].store.classes == ["a", "b"]


@pytest.fixture(scope="module")
def graded(stores):
    """Each image is as bright as its `level`, so mixing shows in both alike."""
    samples = [(np.full((8, 8, 3), 20 * row, np.uint8), row % 3) for row in range(12)]
    store, level = dp.convert(samples, out=stores / "graded"), np.arange(12) * 20 / 255
    logits = np.broadcast_to(level[:, None, None], (12, 2, 3))
    return store.with_columns(level=level, logits=logits, sample_id=range(12), note=["x"] * 12)


@pytest.mark.parametrize("mix", [T.MixUp, T.CutMix])
def test_mixing_blends_the_fields_that_it_is_told_to(graded, mix):
    recipe = [mix(fields=["level", "logits"], label_smoothing=0.1)]
    target = ("label", "level", "logits", "sample_id", "index", "note")
    for images, (labels, level, logits, ids, rows, _) in epoch(
        graded, 6, train=True, transforms=recipe, target=target
    ):
        torch.testing.assert_close(level, images.mean((1, 2, 3)))
        torch.testing.assert_close(logits[:, 1, 2], level)
        assert labels.shape == (6, 3) and torch.equal(ids, rows)


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"target": ("label", "level")}, None, r"not 'level'; give them fields=\['level'\]"),
        ({"target": "sample_id"}, None, "not 'sample_id'"),
        ({"target": ("label", "note")}, None, "not 'note'"),
        ({"target": "note"}, "note", "which 'note' is not"),
        ({}, "levle", "no target 'levle'"),
        ({"target": "index", "target_transform": int}, None, "with_columns"),
        ({"target": "geometry"}, None, "cannot follow MixUp"),
    ],
)
def test_mixing_refuses_what_it_would_leave_behind(graded, options, fields, message):
    with pytest.raises(dp.OptionError, match=message):
        loader(graded, transforms=[T.MixUp(fields=fields)], **options)


def test_clip_on_a_filtered_mix_of_shards_resumes_on_other_ranks(tmp_path):
    from transformers import ByT5Tokenizer

    parts = []
    for name, count in (("web", 30), ("own", 6)):
        members = {}
        for row in range(count):
            record = {"caption": f"{name} {row}", "similarity": row % 3 / 4}
            members[f"{row}.jpg"] = encoded(noise(20, 24, seed=row))
            members[f"{row}.json"] = json.dumps(record).encode()
        store = dp.convert("webdataset", write(tmp_path / name, {"0.tar": tar_of(members)}))
        parts.append(store.select(store.column("similarity") > 0.2))
    mix, tokenizer, threads = dp.concat(parts, weights=[1, 1]), ByT5Tokenizer(), set()

    def tokenize(batch):
        threads.add(threading.current_thread())
        return {**batch, **tokenizer(batch["text"], padding=True, return_tensors="pt")}

    def samples(every):
        return sorted(
            (tokenizer.decode(ids, skip_special_tokens=True), image.sum().item())
            for batches in every
            for batch in batches
            for ids, image in zip(batch["input_ids"], batch["pixels"], strict=True)
        )

    options = {"train": True, "transforms": [T.RandomResizedCrop(8)], "batch_transform": tokenize}
    options["output"] = {"pixels": "image", "text": "caption"}
    whole = ranks(mix, 2, batch_size=3, **options)
    names, numbers = zip(*(text.split() for text, _ in samples(whole)), strict=True)
    assert names == ("own",) * 12 + ("web",) * 12 and all(int(n) % 3 for n in numbers)
    rest = ranks(mix, 3, state_after(2, mix, batch_size=3, **options), batch_size=2, **options)
    assert samples(rest) == samples(batches[2:] for batches in whole)
    assert threading.current_thread() not in threads


def test_an_error_in_batch_transform_comes_at_its_batch(tiny):
    batches = iter(
        loader(tiny, 4, target="index", batch_transform=lambda b: 1 // (8 - b[1][0].item()))
    )
    assert [next(batches), next(batches)] == [0, 0]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_the_loop_of_timm(tiny):
    recipe = [T.RandomChoice([T.MixUp(label_smoothing=0.1), T.CutMix(label_smoothing=0.1)])]
    made = loader(tiny, 8, train=True, transforms=recipe, target=("label", "index"))
    plain = epoch(tiny, 40)[0][0]
    assert len(made.dataset) == len(made.sampler) == 40 and made.dataset[5][1] == (1, 5)
    assert made.dataset.filename(5) == tiny.filename(5)
    for number, size in enumerate((8, 20, 5)):
        made.sampler.set_epoch(number)
        if number == 2 and made.mixup_enabled:
            made.mixup_enabled = False
        made.batch_size, expected = size, list(made.sampler)
        images, targets = zip(*made, strict=True)
        labels, rows = map(torch.cat, zip(*targets, strict=True))
        assert (len(images), rows.tolist()) == (len(made), expected) and len(made) == 40 // size
        assert torch.equal(torch.cat(images), plain[rows]) == (number == 2)
    theirs = Mixup(label_smoothing=0.1, num_classes=4)
    theirs.mixup_enabled = False
    torch.testing.assert_close(labels, theirs(plain.clone(), rows % 4)[1])


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("even", [False, True])
def test_the_samplers_length_is_the_ranks_samples(tiny, train, even):
    for count in (1, 12, 13, 17):
        for rank in range(3):
            options = {"indices": range(count), "train": train, "even_batches": even}
            made = loader(tiny, 4, rank=rank, world_size=3, **options)
            assert (len(made.sampler), len(made.dataset)) == (len(list(made.sampler)), count)


def test_an_assignment_without_effect_raises(tiny):
    made = loader(tiny)
    for name in ("transforms", "drop_last", "mixup_enabled", "dataset", "sampler", "num_workers"):
        with pytest.raises(AttributeError):
            setattr(made, name, False)
    with pytest.raises(AttributeError, match="set_transforms"):
        made.dataset.transform = abs

    class Named(dp.Loader):
        pass

    (own := Named(tiny)).name = "mine"
    with pytest.raises(dp.OptionError, match="no effect"):
        own.shuffle = True


def test_two_passes_at_once_are_refused_but_a_peek_is_not(tiny):
    made = loader(tiny, train=True, target="index")
    with pytest.raises(dp.OptionError, match=r"zip\(loader, loader\)"):
        list(zip(made, made, strict=True))
    rows = [row for _, own in made for row in own.tolist() if next(iter(made))]
    assert sorted(rows) == list(range(40))
    assert len(list(zip(*[loader(tiny)] * 2, strict=True))) == 5


def test_buckets_come_in_their_own_sizes_and_resume_whole(stores):
    shapes = [(30, 31), (20, 44), (50, 22), (40, 36), (18, 30)] * 5
    store = dp.convert(
        [(noise(*shape), 0) for shape in shapes], out=stores / "aspects", short_side=20
    )
    options = {"train": True, "transforms": [T.BucketCrop(SIZES), T.RandomHorizontalFlip()]}
    options |= {"target": ("index", "original_size", "geometry")}
    options["batch_sampler"] = dp.AspectBuckets(store, SIZES, 3)
    whole = in_turns(ranks(store, 2, **options))
    assert sorted(row for _, (rows, *_) in whole for row in rows.tolist()) == list(range(25))
    for images, (rows, originals, matrices) in whole:
        assert {SIZES[[0, 1, 2, 0, 1][row % 5]] for row in rows} == {images.shape[2:]}
        assert originals.tolist() == [list(shapes[row]) for row in rows]
        assert torch.allclose(matrices[:, 0, 0].abs(), matrices[:, 1, 1], rtol=0.1)
    rest = in_turns(ranks(store, 3, state_after(2, store, **options), **options))
    torch.testing.assert_close(rest, whole[4:], rtol=0, atol=0)


def test_p_classes_of_k_samples(tiny):
    sampler = dp.PKBatches(tiny.labels, 2, 5)
    whole = in_turns(ranks(tiny, 2, train=True, batch_sampler=sampler, target="index"))
    assert sorted(rows_of(whole)) == list(range(40))
    assert all((rows % 4).unique(return_counts=True)[1].tolist() == [5, 5] for _, rows in whole)
    assert [sorted(rows) for rows in dp.PKBatches([0, -1, 1, 1], 2, 2)] == [[0, 0, 2, 3]]


@pytest.mark.parametrize("name", ["tiny", "jpegs"])
def test_ranks_share_out_any_batch_sampler_whole(request, name):
    store, batches = request.getfixturevalue(name), [[4], [1, 2, 3], [0, 9], [5, 5, 6, 7, 8], [20]]

    def rows(world_size, **options):
        every = ranks(store, world_size, **{"batch_sampler": batches, "target": "index", **options})
        return [[own.tolist() for _, own in rank] for rank in every]

    assert rows(2) == [batches[::2], batches[1::2]]
    assert rows(2, train=True) == [batches[::2], [*batches[1::2], batches[0]]]
    assert rows(2, train=True, drop_last=True) == [batches[:4:2], batches[1::2]]
    drawn = rows(2, batch_sampler=BatchSampler(RandomSampler(range(20)), 3, False))
    assert sorted(row for rank in drawn for own in rank for row in own) == list(range(20))
    sharded = BatchSampler(DistributedSampler(range(20), 2, 1), 3, False)
    with loader(store, None, batch_sampler=sharded, target="index") as made:
        made.set_epoch(3)
        assert [own.tolist() for _, own in made] == list(sharded) and sharded.sampler.epoch == 3


def test_batches_may_grow_from_one_epoch_to_the_next(jpegs):
    batches = [[0]]
    with loader(jpegs, None, batch_sampler=batches, target="index") as made:
        assert rows_of(made) == [0]
        batches.append([1, 2, 3])
        assert rows_of(made) == [0, 1, 2, 3]
        assert dp.profile(made, batches=2).to_dict()["stages"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sampler": [[0]], "batch_size": 4}, "both decide"),
        ({"batch_sampler": [[0]], "shuffle": True}, "both decide"),
        ({"batch_sampler": iter([[0]])}, "every epoch"),
        ({"batch_sampler": [0, 1]}, "Each batch"),
        ({"batch_sampler": [[0], []]}, "Batch 1 .* is empty"),
        ({"output": {"y": "lable"}}, "no target 'lable'; it has label"),
        ({"output": {"x": "image"}, "target": "label"}, "takes the place"),
        ({"batch_transform": lambda batch: None}, "must return"),
    ],
)
def test_bad_batch_options(tiny, options, message):
    with pytest.raises(dp.OptionError, match=message):
        list(dp.Loader(tiny, device="cpu", **options))


def test_fix_labels_and_add_images_without_converting_again(tmp_path):
    old = dp.convert("folder", write(tmp_path / "old", jpeg_files("cat/a.jpg", "dog/b.jpg")))
    new = dp.convert("folder", write(tmp_path / "new", jpeg_files("ant/c.jpg", "dog/d.jpg")))
    store = dp.concat([old.with_columns(label=[1, 1]), new])
    ((_, (rows, labels, names)),) = epoch(store, target=("index", "label", "filename"))
    assert (rows.tolist(), labels.tolist(), names[:2]) == (
        [0, 1, 2, 3],
        [1, 1, 2, 1],
        old.filenames(),
    )
    assert store.classes == ["cat", "dog", "ant"] and old.labels.tolist() == [0, 1]
