"""Letting every rank see the saves that another rank still has under way.

The counts live in the process group's key-value store. Unlike a barrier, that lets one rank wait
by itself, and cannot get in the way of the trainer's own collectives.
"""

import contextlib
import os
import time
from collections.abc import Iterator

import torch

from cloudckpt.location import Location
from cloudckpt.torch import internals

_POLL_SECONDS = 0.02


@contextlib.contextmanager
def announced(location: Location) -> Iterator[None]:
    store = internals.default_store()
    keys = [_key(None), _key(location)] if store is not None else []
    for key in keys:
        store.add(key, 1)
    try:
        yield
    finally:
        for key in keys:
            with contextlib.suppress(RuntimeError):  # The job is over, so nobody is waiting.
                store.add(key, -1)


def wait(location: Location | None = None) -> None:
    """Wait for every rank's saves to one place, or to any."""
    # A forked data loader would share the store's connection with its parent.
    store = internals.default_store() if torch.utils.data.get_worker_info() is None else None
    # The store goes away with rank 0's process, which finishes its saves before it exits.
    with contextlib.suppress(RuntimeError):
        while store is not None and store.add(_key(location), 0) > 0:
            time.sleep(_POLL_SECONDS)


def _key(location: Location | None) -> str:
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return f"cloudckpt/{restart}/{str(location or '*')!a}"
