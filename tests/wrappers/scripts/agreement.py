"""Under torchrun: ranks that differ in one way after another, and what each was told."""

import itertools
import json
import sys
from pathlib import Path

import torch.distributed as dist

import dali_pipes as dp

dist.init_process_group("gloo")
rank, store = dist.get_rank(), dp.Store(sys.argv[1])


def loader(**options):
    return dp.Loader(store, 4, **{"train": True, "target": "index", "device": "cpu", **options})


def look(made, batches):
    if rank == 0:
        list(itertools.islice(made, batches))
    return made


def named(made, epoch):
    made.set_epoch(epoch)
    return made


def restored(made):
    made.load_state_dict(made.state_dict() | {"position": 8 * rank})
    return made


def resized(made):
    assert not outcome(made, False)
    made.batch_size = 4 + rank
    return made


def on_different_lines(seed):
    if rank == 0:
        return loader(seed=0)
    return loader(seed=seed)


CASES = {
    "one batch": lambda: look(loader(), 1),
    "one batch of another epoch": lambda: named(look(loader(), 1), 5),
    "two batches and set_epoch": lambda: named(look(loader(), 2), 1),
    "an epoch and set_epoch": lambda: named(look(loader(), 99), 0),
    "an evaluation": lambda: look(loader(train=False), 99),
    "two batches": lambda: look(loader(), 2),
    "an epoch": lambda: look(loader(), 99),
    "set_epoch": lambda: named(loader(), rank),
    "state": lambda: restored(loader()),
    "batch_size": lambda: resized(loader()),
    "other lines": lambda: on_different_lines(seed=0),
    "other lines and seeds": lambda: on_different_lines(seed=1),
    "drop_last": lambda: loader(drop_last=bool(rank), indices=range(37)),
    "sampler": lambda: loader(sampler=list(range(24 + 8 * rank))),
}


def outcome(made, in_step):
    """The error of a pass, if any. With `in_step` each step has a collective, as under DDP."""
    batches, error = iter(made), ""
    while True:
        try:
            is_over = next(batches, None) is None
        except dp.OptionError as refusal:
            is_over, error = True, str(refusal)
        if is_over or in_step:
            told = [None, None]
            dist.all_gather_object(told, (is_over, error))
            if any(is_over for is_over, _ in told):
                return "".join(error for _, error in told)


found = {
    name: [outcome(make(), in_step) for in_step in (True, False)] for name, make in CASES.items()
}
if rank == 0:
    Path(sys.argv[2]).write_text(json.dumps(found))
dist.destroy_process_group()
