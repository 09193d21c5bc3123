"""One of two ranks, which trains with accelerate and with Trainer, and writes down what it saw."""

import json
import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator

import dali_pipes as dp

store, folder = dp.Store(sys.argv[1]), Path(sys.argv[2])
OUTPUT = {"pixel_values": "image", "labels": "label", "rows": "index"}


class Model(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 4)
        self.seen = []

    def forward(self, pixel_values, labels, rows):
        self.seen += rows.tolist() * self.training
        logits = super().forward(pixel_values.mean((2, 3)))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "rows": rows}


def loader(**options):
    recipe = [dp.transforms.RandomCrop(4)]
    return dp.Loader(store, 3, transforms=recipe, output=OUTPUT, device="cpu", **options)


def with_accelerate(resume):
    accelerator, bare, steps = Accelerator(cpu=True, gradient_accumulation_steps=2), Model(), []
    optimizer = torch.optim.SGD(bare.parameters(), 0.1)
    model, optimizer, train = accelerator.prepare(bare, optimizer, loader(train=True))
    accelerator.register_for_checkpointing(train)
    if resume:
        accelerator.load_state(folder / "accelerate")
    for _ in range(train.epoch, 2):
        for batch in train:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            steps.append(accelerator.sync_gradients)
            if len(steps) == 4 and not resume:
                accelerator.save_state(folder / "accelerate")
    gathered = [accelerator.gather_for_metrics(b["rows"]) for b in loader(even_batches=True)]
    accelerator.wait_for_everyone()
    found = {"steps": steps, "gathered": torch.cat(gathered).tolist()}
    return {"seen": bare.seen, "weights": bare.weight.tolist(), **found}


def with_trainer(resume):
    arguments = transformers.TrainingArguments(
        folder / "trainer",
        per_device_train_batch_size=3,
        per_device_eval_batch_size=3,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        save_steps=6,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = dp.Trainer(
        bare := Model(), arguments, train_dataset=loader(train=True), eval_dataset=loader()
    )
    trainer.train(resume and str(folder / "trainer/checkpoint-6"))
    found = {"steps": trainer.state.global_step, "loss": trainer.evaluate()["eval_loss"]}
    found["gathered"] = trainer.predict(loader()).predictions.tolist()
    return {"seen": bare.seen, "weights": bare.weight.tolist(), **found}


results = {run.__name__: [run(False), run(True)] for run in (with_accelerate, with_trainer)}
(folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
torch.distributed.destroy_process_group()
