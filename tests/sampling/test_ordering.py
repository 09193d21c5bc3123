from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import dali_pipes as dp
from dali_pipes.sampling.order import Sharding
from dali_pipes.sampling.progress import Cursor
from dali_pipes.sampling.rng import BatchRng
from dali_pipes.sampling.schedule import ShuffleSchedule

SMALL = st.integers(1, 7)


def all_steps(order, batch_size, world_size, even, drop_last=False, start=0):
    cuts = [Sharding(batch_size, rank, world_size, even, drop_last) for rank in range(world_size)]
    steps = [list(order.steps(cut, Cursor(0, start))) for cut in cuts]
    assert [cut.count(len(order), start) for cut in cuts] == list(map(len, steps))
    return steps


@settings(max_examples=300)
@given(st.integers(0, 60), SMALL, SMALL, st.integers(1, 3), st.booleans(), st.booleans())
def test_an_epoch_holds_each_sample_once(length, batch_size, world_size, repeats, train, drop_last):
    order = ShuffleSchedule(length, None, repeats, train, 0).order(0)
    steps = all_steps(order, batch_size, world_size, train, drop_last)
    rows = Counter(row for own in steps for step in own for row in step.rows.tolist())
    rest = length * repeats % (batch_size * world_size)
    assert all(1 <= len(step.rows) <= batch_size for own in steps for step in own)
    if train or drop_last:
        assert len(set(map(len, steps))) == 1
    if drop_last:
        assert rows.total() == length * repeats - rest
        assert max(rows.values(), default=0) <= repeats
    else:
        assert rows >= Counter(list(range(length)) * repeats)
        assert rows.total() - length * repeats == (
            world_size - rest if train and 0 < rest < world_size else 0
        )


@settings(max_examples=300)
@given(st.integers(1, 60), SMALL, SMALL, SMALL, SMALL, st.data())
def test_any_world_continues_any_other(length, batch_size, world_size, new_size, new_world, data):
    order = ShuffleSchedule(length, None, 1, True, 3).order(2)
    before = all_steps(order, batch_size, world_size, True)
    done = data.draw(st.integers(1, len(before[0])))
    (stop,) = {own[done - 1].stop for own in before}
    after = all_steps(order, new_size, new_world, True, start=stop)
    steps = [step for own in [*(own[:done] for own in before), *after] for step in own]
    positions = sorted(p for step in steps for p in step.positions.tolist() if p < length)
    assert positions == list(range(length))


def test_orders_are_uniform_permutations_of_seed_and_epoch():
    orders = Counter(
        tuple(ShuffleSchedule(4, None, 1, True, seed).order(epoch).rows)
        for seed in range(40)
        for epoch in range(40)
    )
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > 0.01
    one, other = (
        ShuffleSchedule(9999, None, 1, True, s).order(e).rows for s, e in [(0, 1), (1, 0)]
    )
    assert abs(stats.spearmanr(one, other).statistic) < 0.05
    assert abs(stats.spearmanr(one, np.arange(9999)).statistic) < 0.05


def test_orders_and_draws_stay_as_they_are_so_that_checkpoints_resume():
    assert ShuffleSchedule(8, None, 1, True, 1).order(2).rows.tolist() == [7, 3, 2, 1, 6, 0, 4, 5]
    assert BatchRng.at(1, 2, np.arange(3)).stream("a").integers(0, 1000).tolist() == [
        486,
        323,
        628,
    ]


def test_draws_are_independent_and_follow_their_distributions():
    random = BatchRng.at(0, 0, np.arange(5000))
    others = [
        random.stream("a"),
        BatchRng.at(0, 1, np.arange(5000)),
        BatchRng.at(0, 0, np.arange(1, 5001)),
    ]
    columns = [*random.uniform(shape=(3,)).T, *(other.uniform() for other in others)]
    assert np.abs(np.corrcoef(columns) - np.eye(6)).max() < 0.05
    for values, expected in [
        (columns[0], stats.uniform()),
        (random.normal(2, 3), stats.norm(2, 3)),
        (random.beta(0.2, 0.2), stats.beta(0.2, 0.2)),
        (random.dirichlet(0.5, 3)[:, 1], stats.beta(0.5, 1)),
    ]:
        assert stats.kstest(values, expected.cdf).pvalue > 0.01


@given(st.lists(st.integers(-1, 5), min_size=1).filter(lambda labels: max(labels) >= 0))
def test_balanced_caps_each_class_at_the_mean(labels):
    sizes = Counter(label for label in labels if label >= 0)
    rows = dp.balanced(labels)
    assert len(set(rows)) == len(rows)
    cap = sizes.total() // len(sizes)
    assert Counter(labels[row] for row in rows) == {k: min(n, cap) for k, n in sizes.items()}


def test_balanced_follows_its_seed():
    labels = [0] * 100 + [1] * 2
    assert (
        dp.balanced(labels).tolist()
        == dp.balanced(labels, 4711).tolist()
        != dp.balanced(labels, 1).tolist()
    )
    with pytest.raises(dp.DaliPipesError, match="no sample has a label"):
        dp.balanced([-1, -1])
