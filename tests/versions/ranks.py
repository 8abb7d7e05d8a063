"""Two gloo ranks, each in a fresh interpreter, so that its exit status counts too."""

import os
import tempfile
import time

import torch
import torch.distributed as dist

from tests.support.children import child


def on_two_ranks(work, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        first, second = (
            child(_rank, rank, folder, work, arguments, method="spawn") for rank in (0, 1)
        )
        with first, second:
            pass


def _rank(rank, folder, work, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    os.chdir(folder)
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    dist.barrier()  # `work` may end while the other rank still connects to this one.
    work(*arguments)
    # Gloo frees the last collective's tensors on a thread that needs the GIL. Older releases of
    # torch hold the GIL while they wait for that thread to end, so give it time first.
    time.sleep(0.5)
    dist.destroy_process_group()
