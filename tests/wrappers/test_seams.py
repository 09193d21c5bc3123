"""A loader needs no more of a data source and of a schedule than their protocols say."""

from dataclasses import replace

import numpy as np
import torch

from dali_pipes.fields.base import ColumnReader
from dali_pipes.sampling.order import Order
from dali_pipes.store.source import DataSource
from dali_pipes.wrappers.loader import copy_of
from dali_pipes.wrappers.runtime.targets import Targets
from dali_pipes.wrappers.runtime.timeline import Timeline
from tests.helpers import loader, rows_of
from tests.recipes import JOINT


class OnlyTheProtocol:
    def __init__(self, store):
        names = {*vars(DataSource), *vars(ColumnReader), *DataSource.__annotations__}
        vars(self).update({name: getattr(store, name) for name in names if name[0] != "_"})
        self.length = len(store)

    def __len__(self):
        return self.length


def test_any_data_source(scenes, videos):
    for store, keys, recipe in ((scenes, "all", JOINT["ssd"]), (videos, None, [])):
        source = OnlyTheProtocol(store.source)
        with loader(store, transforms=recipe, target_keys=keys) as plain:
            targets = Targets(source, None, keys, None)
            config = replace(plain.frozen_config, source=source).with_recipe(targets=targets)
            with copy_of(plain, config, Timeline()) as other:
                torch.testing.assert_close(list(other), list(plain), rtol=0, atol=0)
                assert other.state_dict() == plain.state_dict()


class Countdown:
    shard = None

    def count(self, sharding):
        return sharding.count(5)

    def begin(self, cursor):
        return Order(5, np.arange(5)[::-1] + cursor.epoch), cursor

    def copy(self):
        return self

    def state(self):
        return {"shuffle": "countdown"}


def test_any_schedule(tiny):
    plain = loader(tiny, 2, target="index")
    with copy_of(plain, replace(plain.frozen_config, schedule=Countdown()), Timeline()) as made:
        assert (len(made), rows_of(made), rows_of(made)) == (3, [4, 3, 2, 1, 0], [5, 4, 3, 2, 1])
        assert made.state_dict()["shuffle"] == "countdown"
