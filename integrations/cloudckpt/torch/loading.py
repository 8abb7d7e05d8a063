"""Loading any file that `torch.load` opens, with parallel reads and every checksum checked."""

import functools
import os
import pickle
import warnings
from typing import Any

import torch

from cloudckpt import libc
from cloudckpt.errors import UnknownFormatError
from cloudckpt.formats import zip as zips
from cloudckpt.formats.base import Malformed
from cloudckpt.formats.torch import LEGACY_MAGIC
from cloudckpt.loaders import host
from cloudckpt.location import Url
from cloudckpt.options import MIB, Options
from cloudckpt.torch import internals, ranks
from cloudckpt.transfer import buffers, pending
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.reader import Reader
from cloudckpt.transfer.source import Source, with_one_version


def load(
    url: Url,
    map_location: Any = None,
    weights_only: bool | None = True,
    *,
    options: Options | None = None,
) -> Any:
    """Give what `torch.load` gives, or raise `CorruptCheckpointError` if the file is damaged.

    Example::

        model.load_state_dict(cloudckpt.torch.load("gs://bucket/model.pt", map_location="cpu"))
    """
    place = Place.of(url, options)
    pending.wait(place.location)
    ranks.wait(place.location)
    restricted = internals.is_restricted(weights_only)
    return with_one_version(place, functools.partial(_load, map_location, restricted))


def _load(map_location: Any, restricted: bool, source: Source) -> Any:
    stock = functools.partial(torch.load, map_location=map_location, weights_only=restricted)
    source.keep_edges()
    head = source.read(0, 512)
    try:
        if any(magic in head[:32] for magic in LEGACY_MAGIC):
            return _load_legacy(source, stock)
        if head.startswith(zips.MAGIC) or b"PK\5\6" in source.read(max(source.size - 22, 0), 4):
            return _load_archive(source, stock, map_location, restricted)
        return _load_other(source, head, stock)
    except Malformed as error:
        raise source.corrupt(str(error)) from None
    except pickle.UnpicklingError as error:
        if not restricted:
            raise
        raise pickle.UnpicklingError(
            f"Weights only load failed for {source.url}. If you trust the file, pass "
            f"weights_only=False, which lets it run code. The cause: {error}"
        ) from None


def _load_archive(source: Source, stock: Any, map_location: Any, restricted: bool) -> Any:
    members = zips.members(source)
    root = members[0].name.partition("/")[0] + "/" if members else ""
    names = {member.name.removeprefix(root) for member in members}
    if "data.pkl" not in names:
        zips.check_all(members[:1], source.read)
        source.read_the_rest()
        raise _not_torch(source, "it is a zip archive without a data.pkl")
    if str(map_location) == "meta":
        with Reader(source) as file:
            return stock(file)
    if "constants.pkl" in names or any(member.compressed for member in members):
        return _load_from_disk(source, members, stock)
    if not internals.can_unpickle():
        warnings.warn(
            f"With torch {torch.__version__}, loads go through a temporary file, which is slower. "
            "Upgrade cloudckpt.",
            RuntimeWarning,
            stacklevel=1,
        )
        return _load_from_disk(source, members, stock)
    records, storages = _read_members(source, members, root)
    try:
        return internals.unpickle(records, storages, map_location, restricted)
    except internals.MissingStorage as error:
        raise source.corrupt(f"member {root}{error} is missing or too short") from None


def _read_members(
    source: Source, members: list[zips.Member], root: str
) -> tuple[dict[str, memoryview], dict[str, Any]]:
    """Each storage is torch's own allocation, so it can be resized, and is freed by itself."""
    records: dict[str, memoryview] = {}
    storages: dict[str, Any] = {}

    def allocate(member: zips.Member) -> memoryview:
        name = member.name.removeprefix(root)
        if not name.startswith("data/"):
            records[name] = buffers.allocate(member.size)
            return records[name]
        storages[name] = storage = torch.UntypedStorage(member.size, device="cpu")
        if member.size >= MIB:
            libc.prefer_huge_pages(storage.data_ptr(), member.size)
        return buffers.foreign(storage.data_ptr(), member.size, storage)

    host.read_archive(source, members, allocate)
    return records, storages


def _load_from_disk(source: Source, members: list[zips.Member], stock: Any) -> Any:
    with source.as_file() as path, open(path, "rb") as file:
        zips.check_all(members, lambda start, size: os.pread(file.fileno(), size, start))
        return stock(file, mmap=False)


def _load_legacy(source: Source, stock: Any) -> Any:
    source.forget_reads()
    try:
        with Reader(source) as file:
            result = stock(file, mmap=False)
    except (EOFError, RuntimeError, pickle.UnpicklingError) as error:
        source.read_the_rest()
        if isinstance(error, EOFError) or "EOF" in str(error) or "truncated" in str(error):
            raise source.corrupt("it ends too early") from None
        raise
    source.read_the_rest()
    return result


def _load_other(source: Source, head: bytes, stock: Any) -> Any:
    if not head:
        raise source.corrupt("it is empty")
    # torch.load takes safetensors by the file's suffix, and its oldest format is a tar archive.
    safetensors = source.url.endswith(".safetensors") and head[8:9] == b"{"
    if not safetensors and head[257:262] != b"ustar":
        raise _not_torch(source, f"it starts with {head[:24]!r}")
    with source.as_file(".safetensors" if safetensors else "") as path:
        return stock(path)


def _not_torch(source: Source, cause: str) -> UnknownFormatError:
    return UnknownFormatError(
        f"Cannot load {source.url}: {cause}, so torch.save did not write it. Check the URL."
    )
