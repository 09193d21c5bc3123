import json

import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import dali_pipes as dp
from tests.helpers import loader, python
from tests.wrappers.scripts import recorder

pytestmark = pytest.mark.filterwarnings("ignore")


def steps(store, epochs, batch_size=8, **options):
    with loader(store, batch_size, train=True, target="index", **options) as batches:
        return [[number, rows.tolist()] for number in range(epochs) for _, rows in batches]


def fit(store, checkpoint=None, module=False, **options):
    model = recorder.Recorder()
    options.setdefault("enable_checkpointing", "callbacks" in options)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **recorder.QUIET, **options)
    if module:
        data = [dp.DataModule(store, store, batch_size=8, target="index", drop_last=True)]
    else:
        data = [loader(store, train=train, target="index") for train in (True, False)]
    trainer.fit(model, *data, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize("module", [False, True])
def test_a_trainer_sees_the_same_epochs_as_a_plain_loop(tiny, module):
    model = fit(tiny, module=module)
    assert model.trained == steps(tiny, 3)
    assert model.validated == list(range(40)) * 3


@pytest.mark.parametrize("limit", [1, 3])
def test_limited_epochs_still_move_on(tiny, limit):
    expected = [step for number, step in enumerate(steps(tiny, 3)) if number % 5 < limit]
    assert fit(tiny, limit_train_batches=limit).trained == expected


@pytest.mark.parametrize(("module", "every"), [(False, "step"), (True, "step"), (False, "epoch")])
def test_every_checkpoint_resumes_exactly(tiny, tmp_path, module, every):
    when = {"every_n_train_steps": 1} if every == "step" else {}
    fit(tiny, module=module, callbacks=[ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)])
    for step in range(1, 12) if every == "step" else (5, 10):
        assert fit(tiny, tmp_path / f"step={step}.ckpt", module).trained == steps(tiny, 3)[step:], (
            step
        )


def test_ddp(tiny, tmp_path):
    python(recorder.__file__, tiny.path, tmp_path, cwd=tmp_path)
    for rank in (0, 1):
        trained, validated, mean = json.loads((tmp_path / f"{rank}.json").read_text())
        assert trained == steps(tiny, 2, 3, rank=rank, world_size=2)
        assert validated == list(range(rank, 13, 2)) * 2
        assert mean == pytest.approx(6)
