"""Every use of torch's private API, each with a way out for releases that lack it."""

import inspect
import os
import pickle
import types
from typing import Any

import torch

_YES = ("1", "y", "yes", "true")


class MissingStorage(Exception):
    """The pickle names a storage that the archive does not hold in full."""


def untyped(storage: Any) -> Any:
    """`TypedStorage.untyped()` is the public way, but warns that the class is deprecated."""
    inner = getattr(storage, "_untyped_storage", None)
    return storage.untyped() if inner is None else inner


def save_without_crcs(file: Any, pickle_module: Any, alignment: int) -> None:
    """What `torch.save` does with its CRCs off. The public switches would affect every thread."""
    serialization: Any = torch.serialization
    archive: Any = torch._C.PyTorchFileWriter(file, False, alignment)

    def write_record(name: str, data: Any, size: int) -> None:
        if name == ".storage_alignment":
            data, size = str(alignment), len(str(alignment))
        archive.write_record(name, data, size)

    records = types.SimpleNamespace(write_record=write_record)
    try:
        serialization._save(None, records, pickle_module, serialization.DEFAULT_PROTOCOL, False)
    finally:
        archive.write_end_of_file()


def can_unpickle() -> bool:
    load = getattr(torch.serialization, "_load", None)
    wanted = ["zip_file", "map_location", "pickle_module"]
    return (
        load is not None
        and list(inspect.signature(load).parameters)[:3] == wanted
        and hasattr(torch.serialization, "_weights_only_unpickler")
    )


class _Archive:
    """Stands in for torch's zip reader, and hands out storages that are already filled."""

    def __init__(self, records: dict[str, memoryview], storages: dict[str, Any]) -> None:
        self._records = records
        self._storages = storages

    def has_record(self, name: str) -> bool:
        return name in self._records

    def get_record(self, name: str) -> bytes:
        return bytes(self._records[name])

    def get_storage_from_record(self, name: str, size: int, kind: object) -> torch.Tensor:
        if self._storages.get(name, 0) is None:  # Left out by `only`.
            return torch.empty(size, dtype=torch.uint8, device="meta")
        # Letting go frees the host's copy as soon as torch has moved it to a device.
        buffer: torch.Tensor | None = self._storages.pop(name, None)
        if buffer is None and not size:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        if buffer is None or len(buffer) < size:
            raise MissingStorage(name)
        return buffer

    def serialization_id(self) -> str:
        return bytes(self._records.get(".data/serialization_id", b"")).decode(errors="replace")


def unpickle(
    records: dict[str, memoryview],
    storages: dict[str, Any],
    map_location: Any,
    weights_only: bool | None,
) -> Any:
    """What `torch.load` does once it has opened the archive."""
    serialization: Any = torch.serialization
    module = serialization._weights_only_unpickler if is_restricted(weights_only) else pickle
    if any(buffer is None for buffer in storages.values()):
        restore = serialization._get_restore_location(map_location)

        def map_location(storage: Any, location: str) -> Any:
            return storage if storage.device.type == "meta" else restore(storage, location)

    return serialization._load(_Archive(records, storages), map_location, module, encoding="utf-8")


def is_restricted(weights_only: bool | None) -> bool:
    """None leaves it to torch's default, and torch's two variables keep their meaning."""
    if os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in _YES:
        return True
    if weights_only is not None:
        return weights_only
    forced_off = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in _YES
    return not forced_off and torch.__version__ >= "2.6"


def default_store() -> Any:
    """The key-value store that the ranks of this job share, if there is one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    find = getattr(torch.distributed.distributed_c10d, "_get_default_store", None)
    return find() if find and torch.distributed.get_world_size() > 1 else None
