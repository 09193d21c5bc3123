"""The block shuffle, without a store."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.block_shuffle import distinct
from dali_pipes.sampling import Blocks
from dali_pipes.sampling.order import generator


@given(st.integers(1, 30_000), st.sampled_from([800, 30_000, 110_000, 9e6]), st.integers(0, 99))
def test_an_epoch_has_each_sample_as_often_as_it_is_listed(count, sample_bytes, seed):
    random = generator("test", seed)
    blocks = Blocks(random.permutation(count), sample_bytes)
    for rows in (np.arange(count), random.randint(0, count, count // 2 + 1)):
        for order in (blocks.shuffled, blocks.in_runs):
            assert (np.sort(order(rows, random)) == np.sort(rows)).all()


@pytest.mark.parametrize(("batch_size", "world_size"), [(64, 1), (256, 1), (1024, 1), (256, 8)])
def test_batches_of_a_sorted_store_are_as_varied_as_a_full_shuffles(batch_size, world_size):
    rows = np.arange(1_281_167)
    orders = Blocks(rows, 110_000).shuffled(rows, generator(1)), generator(1).permutation(rows)
    ours, full = (distinct(order * 1000 // len(rows), batch_size, world_size) for order in orders)
    assert ours >= 0.9 * full


def test_a_sample_moves_about_the_epoch_and_meets_other_neighbours():
    rows = np.arange(100_000)
    blocks = Blocks(rows, 110_000)
    first, second = (blocks.shuffled(rows, generator(epoch)).argsort() for epoch in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert abs(np.corrcoef(first, rows)[0, 1]) < 0.1
    assert len(set(zip(first // 64, second // 64, strict=True))) > 0.95 * len(rows)


def test_saved_checkpoints_keep_their_order():
    rows = np.arange(200_000)
    blocks = Blocks(rows, 110_000)
    assert blocks.shuffled(rows, generator("order", 0, 0))[::50_000].tolist() == [
        34693,
        127630,
        44450,
        171585,
    ]
    assert blocks.in_runs(rows, generator("mixture", 0))[::50_000].tolist() == [
        198664,
        187136,
        119640,
        71144,
    ]
