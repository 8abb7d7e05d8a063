"""Train a byte-level language model with Lightning, on an SDS archive beside its checkpoints.

    cloudckpt sds pack texts gs://bucket/run/texts.sds
    torchrun --nproc-per-node 2 examples/train_from_archive.py gs://bucket/run

Kill it at any moment and start it again: no file is repeated or skipped. It needs torchdata.
"""

import math
import os
import sys

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import cloudckpt.sds
from cloudckpt.lightning import CloudCheckpointIO
from cloudckpt.torch import SdsIterableDataset

EPOCHS, BATCH, LENGTH, WIDTH = 3, 6, 256, 64


def encode(file: tuple[str, bytes]) -> tuple[str, torch.Tensor]:
    name, data = file
    return name, torch.tensor(list(data[: LENGTH + 1].ljust(LENGTH + 1)))


class Model(L.LightningModule):
    def __init__(self, archive: str) -> None:
        super().__init__()
        self.letters, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.memory = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.texts = SdsIterableDataset(
            archive, shuffle=True, transform=encode, even_ranks=True, batch_size=BATCH
        )
        self.seen: list[tuple[int, str]] = []  # What these weights were trained on, as proof.

    def train_dataloader(self) -> StatefulDataLoader:
        self.texts.set_epoch(self.current_epoch)
        return StatefulDataLoader(self.texts, batch_size=BATCH, num_workers=2)

    def training_step(self, batch: tuple[list[str], torch.Tensor]) -> torch.Tensor:
        names, text = batch
        scores = self.head(self.memory(self.letters(text[:, :-1]))[0])
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten())
        dist.all_gather_object(of_ranks := [[]] * self.trainer.world_size, names)
        self.seen += [(self.current_epoch, name) for names in of_ranks for name in names]
        self.print(f"Step {self.global_step + 1}, epoch {self.current_epoch}: loss {loss:.4f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint: dict) -> None:
        self.seen = checkpoint["seen"]


def main(url: str) -> None:
    sys.stdout.reconfigure(line_buffering=True)
    L.seed_everything(0, verbose=False)
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    steps = math.ceil(len(cloudckpt.sds.Archive(f"{url}/texts.sds")) // ranks / BATCH)
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=ranks,
        max_steps=EPOCHS * steps,  # With max_epochs, a second resume can repeat an epoch.
        max_epochs=-1,
        reload_dataloaders_every_n_epochs=1,
        plugins=[CloudCheckpointIO()],
        callbacks=[ModelCheckpoint(f"{url}/steps", every_n_train_steps=5)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    latest = cloudckpt.latest(f"{url}/steps")
    trainer.fit(Model(f"{url}/texts.sds"), ckpt_path=latest.url if latest else None)
    trainer.save_checkpoint(f"{url}/final.ckpt")


if __name__ == "__main__":
    main(sys.argv[1])
