"""Real gloo ranks, forked from the test, and a state that they shard."""

import contextlib
import multiprocessing
import os
import tempfile
import traceback

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from cloudckpt.torch import CloudStorageReader, CloudStorageWriter
from tests.support import PATIENCE

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
DIED = "died"


def on_ranks(count, work, patience=3 * PATIENCE):
    """What `work(rank)` gives on each rank, or `DIED`. With a count of 0 there is no group."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = []
        for rank in range(count or 1):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_rank, args=(rank, count, folder, work, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            pipes.append(ours)
        results = []
        for rank, pipe in enumerate(pipes):
            assert pipe.poll(patience), f"Rank {rank} hangs."
            try:
                failure, result = pipe.recv()
            except EOFError:
                failure, result = None, DIED
            assert failure is None, f"On rank {rank}: {failure}"
            results.append(result)
        return results


def _rank(rank, count, folder, work, pipe):
    torch.set_num_threads(1)
    try:
        if count:
            store = dist.FileStore(os.path.join(folder, "store"), count)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
            # One rank may be through while another still connects to it, and `work` may leave.
            dist.barrier()
        pipe.send((None, work(rank)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def whole(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"rows": (1000, 70), "columns": (9, 301), "copies": (5,), "few": (1, 3)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def sharded(seed):
    tensors = whole(seed)
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        placements = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate(), "few": Shard(0)}
        tensors = {
            name: distribute_tensor(tensor, mesh, [placements[name]], src_data_rank=None)
            for name, tensor in tensors.items()
        }
    return {"model": tensors, "seed": seed}


def seed_of(state):
    """The seed that the state was made from, which all its parts must agree on."""
    for name, expected in sharded(state["seed"])["model"].items():
        pair = [
            t.to_local() if isinstance(t, DTensor) else t for t in (state["model"][name], expected)
        ]
        assert torch.equal(*pair), name
    return state["seed"]


def save(url, seed, **arguments):
    dcp.save(sharded(seed), storage_writer=CloudStorageWriter(url), **arguments)


def load(url, reader=CloudStorageReader, **arguments):
    dcp.load(state := sharded(999), storage_reader=reader(url), **arguments)
    return seed_of(state)


def failures(call):
    """By rank, the errors that DCP's exception names. None if the call succeeds."""
    try:
        call()
    except dcp.CheckpointException as error:
        return {rank: failure for rank, (failure, _) in error.failures.items()}
    return None


def shards_in(folder):
    return [name for name in folder.names() if name.endswith(".distcp")]
