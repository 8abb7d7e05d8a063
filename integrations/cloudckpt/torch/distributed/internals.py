"""Every use of DCP's private API. The patches act only on saves through our writer or stager."""

import abc
import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, state_dict_saver, utils

from cloudckpt.torch.distributed import channel as channels
from cloudckpt.torch.distributed.channel import Channel

StorageInfo: Any = filesystem._StorageInfo
VERSION: str = getattr(filesystem, "CURRENT_DCP_VERSION", "1.0.0")

_channel: ContextVar[Channel | None] = ContextVar("cloudckpt_channel", default=None)
_without_barrier: ContextVar[bool] = ContextVar("cloudckpt_without_barrier", default=False)
is_patched = False


class Ours(abc.ABC):
    """What the patches ask of our writer."""

    _ranks: int

    @abc.abstractmethod
    def _refuse_existing(self) -> None: ...

    @abc.abstractmethod
    def _save_later(self, save: Callable[[], Any]) -> Future[Any]: ...


class Staged(dict[str, Any]):
    """A staged state. `lend` has to be told of the save that reads it."""

    lend: Callable[[Future[Any]], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def save_on(channel: Channel | None, state: Any, **arguments: Any) -> Any:
    """`dcp.save`, with its collectives on the channel."""
    if channel is None:
        return dcp.save(state, **arguments | {"no_dist": True})  # type: ignore[attr-defined]
    token = _channel.set(channel)
    try:
        with channel.turn:
            return dcp.save(state, **arguments)  # type: ignore[attr-defined]
    finally:
        _channel.reset(token)


def decoded(item: Any, descriptors: list[str], file: Any) -> bytes:
    """Undo DCP's extensions, such as zstd."""
    stream = filesystem._StorageReaderTransforms().transform_load_stream(item, descriptors, file)
    return bytes(stream.read(-1))


def with_shards(
    tensor: Any, replace: Callable[[Any], Any]
) -> Callable[[Callable[[Any], Any]], Any] | None:
    """For a `ShardedTensor`: applies `replace` to its shards, and gives a way to put them back."""
    if type(tensor) is not import_module("torch.distributed._shard.sharded_tensor").ShardedTensor:
        return None
    size, dtype = tensor.size(), tensor.dtype
    shards = [(copy.copy(shard), replace(shard.tensor)) for shard in tensor.local_shards()]
    kind, rest = type(tensor), vars(tensor) | {"_local_shards": []}
    for shard, _ in shards:
        shard.tensor = None

    def rebuild(restore: Callable[[Any], Any]) -> Any:
        twin: Any = torch.Tensor._make_wrapper_subclass(kind, size, dtype=dtype)
        for shard, stand_in in shards:
            shard.tensor = restore(stand_in)
        vars(twin).update(rest, _local_shards=[shard for shard, _ in shards])
        return twin

    return rebuild


class _Collectives(utils._DistWrapper):
    def __init__(
        self, group: Any, use_dist: bool, coordinator: int, *, channel: Channel | None
    ) -> None:
        super().__init__(group, use_dist and channel is None, coordinator)
        self._channel = channel
        # The process group may be destroyed by now, and DCP would take each rank for the only one.
        if channel is not None:
            self.use_dist, self.rank = True, channel.rank
            self.is_coordinator = channel.rank == coordinator

    def get_world_size(self) -> int:
        return super().get_world_size() if self._channel is None else self._channel.size

    def gather_object(self, object: Any) -> Any:
        if self._channel is None:
            return super().gather_object(object)
        return self._channel.gather(object, self.coordinator_rank)

    def scatter_object(self, object_list: Any) -> Any:
        if self._channel is None:
            return super().scatter_object(object_list)
        return self._channel.scatter(object_list, self.coordinator_rank)

    def broadcast_object(self, object: Any) -> Any:
        if self._channel is None:
            return super().broadcast_object(object)
        return self.scatter_object([object] * self._channel.size)

    def barrier(self) -> None:
        pass  # A rank that has failed never comes to it. `together` takes its place.

    def together(self, step: str, work: Callable[[], Any]) -> Any:
        """A barrier after `work`, at which every rank learns of any rank's failure."""
        results = []
        self.all_reduce(step, lambda: results.append(work()), lambda _: None)
        return results[0]


@functools.cache
def patch() -> None:
    global is_patched
    saver: Any = state_dict_saver
    kinds = ("_ThreadBasedAsyncCheckpointExecutor", "_ProcessBasedAsyncCheckpointExecutor")
    if not all(hasattr(saver, name) for name in (*kinds, "_save_state_dict", "_DistWrapper")):
        warnings.warn(
            f"With torch {torch.__version__}, async_save allocates its copy anew each time and "
            "shares your process group, so give it one of its own. Upgrade torch or cloudckpt.",
            RuntimeWarning,
            stacklevel=1,
        )
        return
    saver._DistWrapper = functools.partial(_collectives, saver._DistWrapper)
    saver._save_state_dict = _with_agreement(saver._save_state_dict)
    for name in kinds:
        executor = getattr(saver, name)
        executor.execute_save = _in_order(executor.execute_save, in_thread=name == kinds[0])
    is_patched = True


def _collectives(stock: Any, *args: Any) -> Any:
    if _channel.get() is None and not _without_barrier.get():
        return stock(*args)
    return _Collectives(*args, channel=_channel.get())


def _with_agreement(stock: Any) -> Any:
    """Without collectives DCP has one barrier, at the end. We need one at the start as well."""

    @functools.wraps(stock)
    def save(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        call.apply_defaults()
        given, writer = call.arguments, call.arguments["storage_writer"]
        if not isinstance(writer, Ours) or given.get("use_collectives", True):
            return stock(*args, **kwargs)
        group = given["process_group"], not given["no_dist"], given["coordinator_rank"]
        ranks, token = _Collectives(*group, channel=_channel.get()), _without_barrier.set(True)
        try:
            # Otherwise a rank could not tell an old checkpoint from a faster rank's commit.
            ranks.together("plan", writer._refuse_existing)
            writer._ranks = ranks.get_world_size()
            return ranks.together("write", lambda: stock(*args, **kwargs))
        finally:
            _without_barrier.reset(token)

    return save


def _in_order(stock: Any, *, in_thread: bool) -> Any:
    @functools.wraps(stock)
    def execute_save(executor: Any, staged: Any, **arguments: Any) -> Future[Any]:
        writer = arguments.get("storage_writer")
        if in_thread and isinstance(writer, Ours):
            alone = arguments.get("no_dist")
            channel = None if alone else channels.of("async_save", arguments.get("process_group"))
            writer.reset(arguments.pop("checkpoint_id", None))  # type: ignore[attr-defined]
            arguments["storage_writer"] = copy.copy(writer)  # The caller may go on to reuse it.

            def save() -> Any:
                state = staged.result() if isinstance(staged, Future) else staged
                return save_on(channel, state, **arguments)

            future = writer._save_later(save)
        else:
            future = stock(executor, staged, **arguments)
        if isinstance(staged, Staged):
            staged.lend(future)
        return future

    return execute_save
