"""What differs between Keras's backends: their tensors, their devices and their processes."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import keras
import numpy as np

from cloudckpt.background.snapshot import Block, Lazy
from cloudckpt.extras import is_installed
from cloudckpt.loaders import arrays, layout
from cloudckpt.loaders.device import Device
from cloudckpt.loaders.host import HostLoader
from cloudckpt.loaders.layout import Loaded
from cloudckpt.loaders.memory import HostMemory, Memory, memory_for
from cloudckpt.transfer import buffers
from cloudckpt.transfer.place import Place

NAME: str = keras.backend.backend()


def block_of(tensor: Any) -> Block | None:
    """A tensor's bytes, without a copy where it is on the host. None for an unusual tensor."""
    if NAME == "jax" and isinstance(tensor, import_module("jax").Array):
        if not tensor.is_fully_addressable and not tensor.is_fully_replicated:
            # A collective, which is why the processes that do not write come here too.
            gather = import_module("jax.experimental.multihost_utils").process_allgather
            return buffers.of_array(gather(tensor, tiled=True))
        from cloudckpt import _jax

        return _jax.block_of(tensor)
    if NAME == "torch":
        torch = import_module("torch")
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            from cloudckpt.torch import devices

            return devices.block_of(tensor)
    if NAME == "tensorflow":
        tf = import_module("tensorflow")
        if isinstance(tensor, tf.Tensor | tf.Variable):
            # TensorFlow copies a variable that is written while a value read from it is alive.
            value = tf.convert_to_tensor(tensor)
            size = value.shape.num_elements() * value.dtype.size
            on_host = "CPU" in value.backing_device
            return Lazy(size, lambda: buffers.of_array(_view(value) if on_host else value.numpy()))
    return None


def _view(tensor: Any) -> Any:
    try:
        return np.from_dlpack(tensor)
    except (AttributeError, BufferError, RuntimeError, TypeError):  # bfloat16, or an old release.
        return tensor.numpy()


def is_writer(model: Any) -> bool:
    """True in one process of a job."""
    if NAME == "jax":
        return not import_module("jax").process_index()
    if NAME == "torch":
        group = import_module("torch.distributed")
        return not (group.is_available() and group.is_initialized() and group.get_rank())
    return NAME != "tensorflow" or bool(model.distribute_strategy.extended.should_checkpoint)


def random_state() -> list[Any]:
    """On torch, dropout and data loaders draw from torch's global generators."""
    if NAME != "torch":
        return []
    torch = import_module("torch")
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [state.numpy() for state in (torch.get_rng_state(), *on_gpu)]


def set_random_state(states: list[Any]) -> None:
    if NAME == "torch":
        torch = import_module("torch")
        setters = [torch.set_rng_state, torch.cuda.set_rng_state][: 1 + torch.cuda.is_available()]
        for setter, state in zip(setters, states, strict=False):
            setter(torch.as_tensor(state).cpu())


def accelerator(place: Place) -> Device | None:
    """The device that the ring or cuFile fills. Whatever the backend, torch supplies it."""
    if place.options.loader in ("auto", "host") or not is_installed("torch"):
        return None
    torch, devices = import_module("torch"), import_module("cloudckpt.torch.devices")
    if not torch.cuda.is_available():
        return devices.device_for(torch.device("cpu")) if place.options.loader == "ring" else None
    device: Device = devices.device_for(torch.device("cuda"))
    return device


@contextlib.contextmanager
def memory(place: Place, largest_range: int | None) -> Iterator[Memory]:
    host = HostMemory(HostLoader(largest_range, place.options.concurrency))
    with memory_for(place, accelerator(place), host) as chosen:
        yield chosen


def value_of(tensor: Loaded, on_host: bool) -> Any:
    """A NumPy array as Keras's own stores give, or a backend's tensor on the device's buffer."""
    if on_host:
        return arrays.as_numpy(tensor)
    torch = import_module("torch")
    shape, dtype = tensor.info.shape, getattr(torch, tensor.info.dtype)
    if not all(shape):
        return np.empty(shape, layout.numpy_dtype(tensor.info.dtype))
    typed = torch.from_dlpack(tensor.buffer).view(dtype).reshape(shape)
    if NAME == "jax":
        return import_module("jax.dlpack").from_dlpack(typed)
    if NAME == "tensorflow":
        return import_module("tensorflow").experimental.dlpack.from_dlpack(typed.__dlpack__())
    return typed
