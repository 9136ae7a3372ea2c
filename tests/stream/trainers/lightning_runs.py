"""Runs of real Lightning that are stopped and resumed. As a script, two processes with DDP.

python lightning_runs.py FOLDER
"""

import json
import logging
import sys
import warnings
from pathlib import Path

import dask
import dask.bag as db
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

import dask_hybrid as dh

EPOCHS = 3  # of 8 batches on one process
KNOWN = db.range(64, npartitions=4)
UNKNOWN = db.range(80, npartitions=4).filter(lambda number: number % 5)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch, index):
        self.trained.append(batch.tolist())
        return self.layer(batch.float()[:, None]).mean()

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            self.validated.append(batch.tolist())

    def configure_model(self):
        """`ModelParallelStrategy` demands it."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def make_loader(bag, **options):
    return dh.stream(bag, **{"batch_size": 8, "shuffle": True, "output": "torch", **options})


def fit(loader, folder=None, *, every=None, resume=None, validation=None, **options):
    """The trained model. It saves in `folder`, at each epoch's end or `every` so many steps."""
    saving = (
        [ModelCheckpoint(folder, "{step}", every_n_train_steps=every, save_top_k=-1)]
        if folder
        else []
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(saving),
        callbacks=saving,
        limit_val_batches=None if validation else 0,
        **{"max_epochs": -1 if "max_steps" in options else EPOCHS, **options},
    )
    trainer.fit(model := Model(), loader, validation, ckpt_path=resume)
    return model


def with_ddp(folder):
    ddp = {"devices": 2, "strategy": "ddp"}
    # The first loader is made before Lightning starts the other process.
    for name, bag, options in (
        ("known", KNOWN, {}),
        ("unknown", UNKNOWN, {"batches_per_epoch": 4}),
    ):
        model = fit(make_loader(bag, **options), folder / name / "ends", **ddp)
        runs = {"whole": model.trained}
        fit(make_loader(bag, **options), folder / name / "steps", every=2, **ddp)
        for saved in ("ends/step=4", "steps/step=6", "steps/step=8"):
            path = folder / name / f"{saved}.ckpt"
            runs[saved] = fit(make_loader(bag, **options), resume=path, **ddp).trained
        (folder / f"{name}-{model.global_rank}.json").write_text(json.dumps(runs))
    halves = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    trained = fit(make_loader(KNOWN), devices=2, strategy=halves, max_epochs=1).trained
    assert trained == [batch.tolist() for batch in make_loader(KNOWN, world_size=1)]


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    dask.config.set(scheduler="threads")
    with_ddp(Path(sys.argv[1]))
