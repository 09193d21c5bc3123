"""A Lightning module that notes its batches. As a script, it trains on two DDP ranks."""

import json
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics

import dali_pipes as dp

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 1, 1)
        self.mean_row = torchmetrics.MeanMetric()
        self.trained, self.validated = [], []

    def training_step(self, batch, _):
        self.trained.append([self.current_epoch, batch[1].tolist()])
        return self.layer(batch[0]).mean()

    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.validated += batch[1].tolist()
        self.mean_row.update(batch[1])
        self.log("row", self.mean_row)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    store, folder, model = sys.argv[1], Path(sys.argv[2]), Recorder()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        enable_checkpointing=False,
        **QUIET,
    )
    training = dp.Loader(store, 3, train=True, target="index", device="cpu")
    trainer.fit(
        model, training, dp.Loader(store, 3, target="index", indices=range(13), device="cpu")
    )
    seen = [model.trained, model.validated, float(trainer.callback_metrics["row"])]
    (folder / f"{trainer.global_rank}.json").write_text(json.dumps(seen))
