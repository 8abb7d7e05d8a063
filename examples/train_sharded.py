"""Train a sharded character-level transformer on Python's reference manual, with DCP at a URL.

    torchrun --nproc-per-node 2 examples/train_sharded.py gs://bucket/run

Kill it at any moment, and start it again on 1, 2, 3, 4 or 6 ranks: it goes on.
"""

import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import cloudckpt
from cloudckpt.torch import CloudStorageReader, CloudStorageWriter

STEPS, SAVE_EVERY, BATCH, LENGTH, WIDTH = 40, 5, 12, 48, 64


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.letters(text) + self.places.weight
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)
        return self.head(x).transpose(1, 2).contiguous()


def main(url: str) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model, mesh = Transformer(), dist.init_device_mesh("cpu", (ranks,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    text = torch.tensor(list("".join(topics.values()).encode())).unfold(0, LENGTH + 1, LENGTH)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    saved, saving = {"step": 0}, None
    if latest := cloudckpt.latest(url):
        dcp.load(saved := state(0), storage_reader=CloudStorageReader(latest.url))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    for step in range(saved["step"] + 1, STEPS + 1):
        draw = torch.Generator().manual_seed(step)
        batch = text[torch.randint(len(text), (BATCH,), generator=draw)].chunk(ranks)[rank]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if step % SAVE_EVERY == 0:
            if saving:
                saving.result()
            writer = CloudStorageWriter(f"{url}/step={step}")
            saving = dcp.async_save(state(step), storage_writer=writer)
            if rank == 0:
                print(f"Step {step} on {ranks} ranks: loss {total / ranks:.4f}", flush=True)
    if saving:
        saving.result()
    if rank == 0:
        cloudckpt.prune(url, keep_last=2)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
