"""The shortest whole job: train with Lightning, checkpoint to a URL, and resume from it.

python -m examples.train_lightning gs://bucket/run
"""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from cloudckpt.lightning import CloudCheckpointIO


class Sine(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)
        )

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.net(x), x.sin())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self) -> DataLoader[torch.Tensor]:
        return DataLoader(torch.linspace(-3, 3, 512).unsqueeze(1), batch_size=32, shuffle=True)


def train(url: str, epochs: int, resume_from: str | None = None) -> str:
    """Returns the URL of the newest checkpoint."""
    plugin, checkpoints = CloudCheckpointIO(), ModelCheckpoint(url)
    trainer = Trainer(
        plugins=[plugin],
        callbacks=[checkpoints],
        max_epochs=epochs,
        devices=1,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Sine(), ckpt_path=resume_from)
    for save in plugin.stats:
        print(f"Saved {save.url}: stalled {save.stall:.3f} s, durable in {save.durable:.3f} s")
    return checkpoints.best_model_path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train for two epochs, then resume for two more.")
    parser.add_argument("url", help="a gs:// or s3:// folder, or a local one")
    url = parser.parse_args().url
    newest = train(url, epochs=2)
    train(url, epochs=4, resume_from=newest)
