"""Loops as people write them see each sample once, on every rank and across a checkpoint."""

import json
import random
import time

import numpy as np
import pytest
import torch

import dali_pipes as dp
from tests.helpers import REPO, loader, rows_of, said, torchrun

TRAIN = {"train": True, "target": "index", "indices": range(11)}


def train(made, first_epoch=0):
    """The usual loop: each step's epoch and rows, and the checkpoint that it saves."""
    for epoch in range(first_epoch, 3):
        made.set_epoch(epoch)
        for _, rows in made:
            yield (epoch, rows.tolist()), made.state_dict()


@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True}, {"sampler": [3, 1, 4, 1, 5]}, {"rank": 1, "world_size": 2}],
    ids=["plain", "drop_last", "sampler", "rank"],
)
def test_the_usual_loop_resumes_from_every_step(tiny, options):
    with loader(tiny, 4, **TRAIN, **options) as made:
        steps, states = zip(*train(made), strict=True)
        for done, ((epoch, _), state) in enumerate(zip(steps, states, strict=True), 1):
            made.load_state_dict(state)
            assert tuple(step for step, _ in train(made, epoch)) == steps[done:]


def test_an_epochs_end_holds_whichever_call_comes_first(tiny):
    first, second = (loader(tiny, 4, **TRAIN) for _ in range(2))
    first.set_epoch(3)
    *_, state = (first.state_dict() for _ in first)
    second.set_epoch(3)
    second.load_state_dict(state)
    assert second.state_dict() == state
    assert rows_of(second) == [] and rows_of(second) == rows_of(first)
    second.load_state_dict(state)
    assert second.epoch == 4 and len(rows_of(second)) == 11


def test_the_shorter_ranks_state_leaves_the_longer_its_last_batch(tiny):
    options = {"target": "index", "indices": range(9), "world_size": 2}
    shorter, longer = (loader(tiny, 4, rank=rank, **options) for rank in (1, 0))
    (state,) = (shorter.state_dict() for _ in shorter)
    longer.load_state_dict(state)
    assert rows_of(longer) == [8]


def test_training_on_looks_is_pointed_out(tiny):
    def looks(count, **options):
        with loader(tiny, **options) as made:
            return [next(iter(made)) for _ in range(count)]

    assert "keep one iterator" in said(looks, 9, train=True)[1]
    assert said(looks, 2, train=True)[1] == said(looks, 9)[1] == ""


def test_ranks_that_would_run_other_epochs_are_told(tiny, tmp_path):
    torchrun(2, REPO / "tests/wrappers/scripts/agreement.py", tiny.path, tmp_path / "found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    causes = {
        "two batches": "the epoch is",
        "set_epoch": "the epoch is",
        "state": "the position is",
        "batch_size": "batch_size is",
        "drop_last": "drop_last is",
        "sampler": "the number of steps is",
    }
    # Without a collective, a rank that is a whole epoch ahead looks like a faster one.
    assert "the epoch is" in found.pop("an epoch")[0]
    # Only collectives show that loaders from different lines belong together.
    assert "seed is" in found.pop("other lines and seeds")[0]
    for name, errors in found.items():
        assert all(causes[name] in e if name in causes else not e for e in errors), (name, errors)


class Draws:
    def __init__(self, before=lambda: None):
        self.before = before

    def __len__(self):
        return 60

    def __iter__(self):
        self.before()
        for _ in range(20):
            time.sleep(1e-3)
            yield from (int(torch.randint(40, ())), random.randrange(40), np.random.randint(40))


def noisy(batch):
    for _ in range(20):
        torch.rand(1), random.random(), np.random.rand()
        time.sleep(1e-3)
    return batch


def test_another_loaders_functions_take_no_numbers_from_a_sampler(tiny):
    alone = rows_of(loader(tiny, sampler=Draws(), target="index"))
    with loader(tiny, 1, batch_transform=noisy, prefetch=30) as other:
        next(iter(other))
        assert rows_of(loader(tiny, sampler=Draws(), target="index")) == alone


def test_a_sampler_may_read_and_close_another_loader(tiny):
    def mine():
        with loader(tiny, 10, batch_transform=noisy) as other:
            assert len(list(other)) == 4

    assert len(rows_of(loader(tiny, sampler=Draws(mine), target="index"))) == 60


@pytest.mark.parametrize("joins", [True, False])
def test_a_trainer_gives_compute_metrics_each_samples_objects(scenes, tmp_path, joins):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, pixel_values, labels):
            return {"loss": torch.zeros(()), "logits": pixel_values.mean((1, 2, 3))}

    def metrics(prediction):
        batches = [prediction.label_ids] if joins else prediction.label_ids
        labels = [own for batch in batches for own in batch]
        assert [own["image_id"] for own in labels] == list(range(50, 56))
        for own, (_, (given, _)) in zip(labels, dp.Dataset(scenes), strict=True):
            assert own["boxes"].tolist() == given["boxes"].tolist()
        return {"samples": len(labels)}

    output = {"pixel_values": "image", "labels": "objects"}
    batches = loader(scenes, 5, transforms=[dp.transforms.PadToBatch()], output=output)
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_eval_batch_size=5, eval_do_concat_batches=joins, use_cpu=True
    )
    trainer = dp.Trainer(Model(1, 1), arguments, eval_dataset=batches, compute_metrics=metrics)
    assert trainer.evaluate()["eval_samples"] == 6
