"""A tiny real model and trainer, from whichever of Lightning's two packages is installed."""

import importlib
import importlib.util
import os
import time

import torch

from cloudckpt.lightning import CloudCheckpointIO

FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
NAMESPACES = [name for name in FABRICS if importlib.util.find_spec(name.partition(".")[0])]
pl = importlib.import_module(NAMESPACES[0])
fabric = importlib.import_module(FABRICS[NAMESPACES[0]])
ModelCheckpoint = pl.callbacks.ModelCheckpoint
STEPS_PER_EPOCH = 2


class Regression:
    """Its `score` metric follows `scores`, epoch by epoch."""

    def __init__(self, width: int = 8, lr: float = 0.1, scores: tuple = (), fail_at: int = -1):
        super().__init__()
        self.save_hyperparameters({"width": width, "lr": lr})
        self.scores, self.fail_at = scores, fail_at
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(width, width)
        self.steps_run = []

    def training_step(self, batch, _):
        if self.global_step == self.fail_at:
            raise ZeroDivisionError("in training")
        self.steps_run.append(self.global_step)
        if self.scores:
            self.log("score", float(self.scores[self.current_epoch]))
        return (self.layer(batch) - 1).square().mean()

    def test_step(self, batch, _):
        self.log("weight", self.layer.weight.sum())

    def train_dataloader(self):
        count = 2 * STEPS_PER_EPOCH * self.trainer.world_size
        rows = torch.linspace(-1, 1, count * self.hparams.width).view(count, -1)
        return torch.utils.data.DataLoader(rows, batch_size=2)

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Model(Regression, pl.LightningModule):
    pass


def model_of(package, **arguments):
    """The same model for either of Lightning's packages."""
    return type("Model", (Regression, package.LightningModule), {})(**arguments)


def slow_down_the_disk(monkeypatch):
    """Long enough for a caller that does not wait for its save to find nothing."""
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: time.sleep(0.02) or fsync(file))


def allow_fsdp_on_cpu(monkeypatch):
    """Later releases allow a subclass of the strategy there. Release 2.2 does not."""
    for name in NAMESPACES:
        trainers = importlib.import_module(f"{name}.trainer.connectors.accelerator_connector")
        fabrics = importlib.import_module(f"{FABRICS[name]}.connector")
        for connector in (trainers._AcceleratorConnector, fabrics._Connector):
            monkeypatch.setattr(connector, "_check_strategy_and_fallback", lambda self: None)


def on(hook, action, base=pl.Callback):
    """A callback that calls `action(trainer)` in one hook."""
    return type("On", (base,), {hook: lambda self, trainer, *_, **__: action(trainer)})()


def make_trainer(*callbacks, io=None, package=pl, kind=None, **settings):
    defaults = {
        "accelerator": "cpu",
        "callbacks": list(callbacks),
        "enable_checkpointing": any(
            isinstance(each, package.callbacks.Checkpoint) for each in callbacks
        ),
        "max_epochs": 3,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if "plugins" not in settings:  # Merely making a plugin is refused on a release that it misfits.
        defaults["plugins"] = [io or CloudCheckpointIO()]
    return (kind or package.Trainer)(**defaults | settings)
