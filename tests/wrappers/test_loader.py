import json
import logging
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.wrappers.runtime import devices
from tests.helpers import epoch, images_of, loader, rows_of
from tests.recipes import RECIPES

TRAIN = {"train": True, "target": "index"}


def orders(store, count, **options):
    with loader(store, **TRAIN | options) as batches:
        return [rows_of(batches) for _ in range(count)]


def test_batches_have_the_promised_types(tiny, jpegs):
    images, labels = epoch(tiny)[0]
    assert (images.shape, images.dtype, labels.dtype) == (
        (8, 3, 12, 10),
        torch.float32,
        torch.int64,
    )
    assert 0 <= images.min() < 0.1 < 0.9 < images.max() <= 1
    assert isinstance(epoch(jpegs, 1)[0][0], list)
    assert isinstance(epoch(jpegs, 1, transforms=[T.Resize(20)])[0][0], list)
    assert epoch(tiny, transforms=[T.Resize(20)])[0][0].shape == (8, 3, 24, 20)
    _, (rows, labels) = epoch(tiny, target=("index", "label"))[1]
    assert (rows.tolist(), labels.tolist()) == (list(range(8, 16)), [0, 1, 2, 3] * 2)
    assert epoch(tiny, 4, target_transform=[9, 8, 7, 6].__getitem__)[0][1].tolist() == [9, 8, 7, 6]


def test_batches_belong_to_the_caller(tiny):
    with loader(tiny, dtype=torch.uint8, channels_last=True) as batches:
        kept = list(batches)
        copies = [(images.clone(), labels.clone()) for images, labels in kept]
        for images, labels in batches:
            images.zero_(), labels.zero_()
        torch.testing.assert_close(list(batches), copies)
    torch.testing.assert_close(kept, copies)


def test_each_epoch_is_a_new_permutation_of_the_seed(tiny):
    first, second = orders(tiny, 2)
    assert sorted(first) == sorted(second) == list(range(40))
    assert second != first != sorted(first)
    assert orders(tiny, 2, batch_size=7) == [first, second] != orders(tiny, 2, seed=1)
    assert orders(tiny, 2, train=False) == orders(tiny, 2, shuffle=False) == [sorted(first)] * 2
    assert orders(tiny, 1, train=False, indices=torch.tensor([5, 3, 5])) == [[5, 3, 5]]


def test_repeats_are_augmented_differently(jpegs):
    images = images_of(jpegs, indices=[4], repeats=6, transforms=RECIPES["train"][:2])
    assert len({image.numpy().tobytes() for image in images}) == 6


def test_peeks_breaks_and_set_epoch(tiny):
    expected = orders(tiny, 6)
    with loader(tiny, **TRAIN) as batches:
        iter(batches)
        assert next(iter(batches))[1].tolist() == expected[0][:8]
        assert rows_of(batches) == expected[0]
        for step, _ in enumerate(batches):
            if step == 1:
                break
        assert rows_of(batches) == expected[2]
        batches.set_epoch(5)
        next(iter(batches))
        assert rows_of(batches) == expected[5]
        batches.sampler.set_epoch(1)
        seen = []
        for _, rows in batches:
            seen += rows.tolist()
            next(iter(batches))
        assert seen == expected[1]


@settings(max_examples=25)
@given(st.integers(0, 14), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans())
def test_len_is_true_on_every_rank(tiny, length, batch_size, world_size, train, drop_last):
    options = {"train": train, "drop_last": drop_last, "target": "index", "indices": range(length)}
    rows = []
    for rank in range(world_size):
        with loader(tiny, batch_size, rank=rank, world_size=world_size, **options) as batches:
            own = list(batches)
            assert len(own) == len(list(batches)) == len(batches)
        rows += rows_of(own)
    if not drop_last:
        assert sorted(set(rows) if train else rows) == list(range(length))


def test_a_restore_at_every_step(jpegs):
    options = {**TRAIN, "transforms": RECIPES["train"]}
    with loader(jpegs, 6, **options) as original:
        states, batches = [original.state_dict()], []
        for _ in range(3):
            for batch in original:
                batches.append(batch)
                states.append(json.loads(json.dumps(original.state_dict())))
    assert max(len(json.dumps(state)) for state in states) < 200
    for step in range(9):
        with loader(jpegs, 6, **options) as restored:
            restored.load_state_dict(states[step])
            assert restored.state_dict() == states[step]
            restored.set_epoch(step // 4)
            next(iter(restored))
            rest = [batch for _ in range(step // 4, 3) for batch in restored]
        torch.testing.assert_close(rest, batches[step:], rtol=0, atol=0)


@settings(max_examples=15)
@given(*[st.integers(1, 4)] * 5, st.data())
def test_resume_is_bit_identical_in_another_world(
    jpegs, size, world, new_size, new_world, threads, data
):
    options = {**TRAIN, "transforms": RECIPES["train"]}
    ((images, rows),) = epoch(jpegs, 23, **options)
    with loader(jpegs, size, rank=world - 1, world_size=world, **options) as before:
        steps = data.draw(st.integers(0, len(before) - 1))
        list(zip(range(steps), before, strict=False))
    done, found = steps * size * world, {}
    for rank in range(new_world):
        with loader(
            jpegs, new_size, rank=rank, world_size=new_world, num_threads=threads, **options
        ) as after:
            after.load_state_dict(before.state_dict())
            own = [pair for batch in after for pair in zip(*batch, strict=True)]
        found |= zip(range(done + rank, 23, new_world), own, strict=False)
    assert sorted(found) == list(range(done, 23))
    for position, (image, row) in found.items():
        assert row == rows[position]
        assert torch.equal(image, images[position])


def test_a_foreign_state_is_refused_with_both_values(tiny, jpegs):
    state = loader(tiny, seed=11).state_dict()
    with pytest.raises(dp.DaliPipesError, match="seed is 11 in the state but 22"):
        loader(tiny, seed=22).load_state_dict(state)
    other = loader(jpegs, seed=11)
    with pytest.raises(dp.DaliPipesError, match=f"{state['store']}.*{other.state_dict()['store']}"):
        other.load_state_dict(state)
    with pytest.raises(dp.DaliPipesError, match="indices"):
        loader(tiny, seed=11, indices=[1]).load_state_dict(state)
    with pytest.raises(dp.DaliPipesError, match="not the result"):
        other.load_state_dict({"epoch": 1})


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_sampler_is_drawn_alike_on_all_ranks_then_sharded_and_resumes(tiny, own_generator):
    def sampler():
        generator = torch.Generator().manual_seed(5) if own_generator else None
        return data.WeightedRandomSampler([9, 1] + [0] * 38, 200, generator=generator)

    untouched = torch.get_rng_state()
    first, second = orders(tiny, 2, sampler=sampler())
    assert torch.equal(torch.get_rng_state(), untouched)
    assert first != second
    assert Counter(first).keys() == {0, 1}
    assert 160 < first.count(0) < 195
    assert not own_generator or first == list(sampler())
    for rank in (0, 1):
        torch.manual_seed(rank)
        assert orders(tiny, 1, sampler=sampler(), rank=rank, world_size=2) == [first[rank::2]]
    with loader(tiny, sampler=sampler(), **TRAIN) as restored:
        restored.load_state_dict(restored.state_dict() | {"epoch": 1, "position": 16})
        assert rows_of(restored) == second[16:]


def test_a_distributed_sampler_is_not_sharded_twice(tiny):
    for rank in range(3):
        sampler = data.DistributedSampler(range(40), 3, rank)
        with loader(tiny, 4, sampler=sampler, **TRAIN) as batches:
            seen = [rows_of(batches) for _ in range(2)]
            assert len(batches) == 4
        assert seen[0] != seen[1] == list(sampler)
    with pytest.raises(dp.DaliPipesError, match="rank 2 of 3"):
        loader(tiny, sampler=sampler, rank=0, world_size=3)


def test_a_sampler_counts_along_indices_and_may_change_between_epochs(tiny):
    sampler = [2, 0]
    with loader(tiny, sampler=sampler, indices=[7, 8, 9], **TRAIN) as batches:
        assert rows_of(batches) == [9, 7]
        sampler[:] = [1]
        assert rows_of(batches) == [8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"target": "mask"}, "no target 'mask'; it has label, index"),
        ({"indices": [40]}, "row 40"),
        ({"indices": [True]}, "flatnonzero"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"dtype": torch.int32}, "dtype is torch.int32"),
        ({"dtype": torch.uint8, "transforms": [T.Normalize([0], [1])]}, "uint8"),
        ({"mode": "CMYK"}, "mode is 'CMYK'"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"device": "cuda:99"}, "CUDA GPU"),
        ({"sampler": [0], "shuffle": True}, "both decide"),
        ({"sampler": iter([0])}, "no length"),
        ({"sampler": data.BatchSampler(range(4), 2, False)}, "single row numbers"),
    ],
)
def test_bad_options(tiny, options, message):
    with pytest.raises(dp.DaliPipesError, match=message):
        epoch(tiny, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_auto_says_once_that_it_fell_back_and_cuda_fails(tiny, caplog):
    devices._say_fallback.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert {dp.Loader(tiny).device.type for _ in range(2)} == {"cpu"}
    assert caplog.text.count("runs on the CPU") == 1
    with pytest.raises(dp.DaliPipesError, match="no CUDA GPU"):
        dp.Loader(tiny, device="cuda")


def test_the_gpu_follows_local_rank_unless_one_was_selected(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [devices.gpu_index(*case) for case in [(0, 8), (0, 1), (5, 8)]] == [3, 0, 5]
    # GPU 0 is current by default, so only its use shows that it was selected.
    assert [devices.gpu_index(0, 8, used) for used in ([0], [0, 3], [3], [1])] == [0, 3, 3, 3]


def test_a_pickled_loader_goes_on_where_it_was(tiny):
    with loader(tiny, transforms=RECIPES["randaugment"], **TRAIN) as original:
        list(original)
        with pickle.loads(pickle.dumps(original)) as copy:
            torch.testing.assert_close(list(copy), list(original))


def test_the_callers_torch_threads_stay_as_they_are(tiny):
    before = torch.get_num_threads()
    epoch(tiny, dtype=torch.bfloat16)
    assert torch.get_num_threads() == before


def test_dataset_backends(jpegs, tiny):
    for store in (jpegs, tiny):
        image, label = dp.Dataset(store, np.asarray, str)[-1]
        assert (image == images_of(store)[-1].permute(1, 2, 0).numpy()).all()
        assert label == str(store.labels[-1])
        assert dp.Dataset(store, mode="L", backend="numpy")[-1][0].shape == image.shape[:2]
    assert dp.Dataset(tiny, load_bytes=True)[0][0].startswith(b"\x89PNG")
    ((images, _),) = data.DataLoader(dp.Dataset(tiny, backend="numpy"), 40, num_workers=1)
    assert images.shape == (40, 12, 10, 3)
