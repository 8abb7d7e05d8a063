"""JAX's arrays as blocks for a snapshot, for Keras and Orbax alike."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from cloudckpt.background.snapshot import Block, Lazy
from cloudckpt.transfer import buffers


def block_of(array: Any) -> Block:
    """The array has to be whole among this process's devices, and alive until it is copied."""
    if array.is_fully_replicated:
        array = array.addressable_data(0)
        if all(device.platform == "cpu" for device in array.devices()):
            return buffers.of_array(np.asarray(array))
    return Lazy(array.nbytes, functools.partial(_fetch, array))


def _fetch(array: Any) -> memoryview:
    if len(array.addressable_shards) == 1:
        return buffers.of_array(_on_host(array))
    whole = np.empty(array.shape, array.dtype)
    for shard in {str(shard.index): shard for shard in array.addressable_shards}.values():
        whole[shard.index] = _on_host(shard.data)
    return buffers.of_array(whole)


def _on_host(array: Any) -> Any:
    """Through another array, since JAX keeps an array's host copy for as long as that lives."""
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        array = jax.device_put(array, jax.local_devices(backend="cpu")[0])
    return np.asarray(array)
