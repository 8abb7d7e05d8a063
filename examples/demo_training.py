"""The demo's two contenders: training with the plugin, and stock Lightning's save."""

import logging
import statistics
import time
import warnings

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import cloudckpt.torch
from cloudckpt.lightning import CloudCheckpointIO
from examples.demo_model import CharTransformer


def hush() -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")


def train(folder: str, epochs: int, steps: int, resume_from: str | None) -> CloudCheckpointIO:
    """Train a new model, or the one in a checkpoint, and save it after each epoch."""
    model, plugin = CharTransformer(steps), CloudCheckpointIO()
    trainer = Trainer(
        plugins=[plugin],
        callbacks=[ModelCheckpoint(folder, filename="{step}", save_top_k=-1)],
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, ckpt_path=resume_from)
    first, last = trainer.global_step - len(model.losses) + 1, trainer.global_step
    print(f"  steps {first} to {last}: mean loss {statistics.fmean(model.losses):.2f}")
    return plugin


def time_stock_saves(urls: list[str], folder: str) -> list[float]:
    """Seconds that stock Lightning takes to save the state in each of these checkpoints."""
    stock, scratch, seconds = TorchCheckpointIO(), f"{folder}/stock.ckpt", []
    stock.save_checkpoint({}, scratch)  # Its imports and first connection are not counted.
    stock.remove_checkpoint(scratch)
    for url in urls:
        state = cloudckpt.torch.load(url)
        started = time.perf_counter()
        stock.save_checkpoint(state, scratch)
        seconds.append(time.perf_counter() - started)
        stock.remove_checkpoint(scratch)
    return seconds
