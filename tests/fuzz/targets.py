"""For each parser, the sample files to mutate. The Hypothesis tests use them too."""

import contextlib
import dataclasses
import fnmatch
import io
import re
import struct
import zipfile
from collections.abc import Callable

from awscrt import checksums

from cloudckpt.formats import registry
from cloudckpt.formats.base import Malformed, NotACheckpoint
from cloudckpt.formats.data import Cursor, InMemory
from cloudckpt.formats.folder import Folder
from cloudckpt.options import Options
from cloudckpt.process import PerProcess
from cloudckpt.stores.base import ObjectInfo, Page, Store
from cloudckpt.transfer.place import Place
from tests import samples
from tests.samples.plain import masked_crc

_LARGEST_SEED = 32 << 10


def repair_ocdbt(data):
    """Give each node the CRC of its bytes, and a file that is one node its length."""
    raw = bytearray(data)
    starts = [match.start() for match in re.finditer(rb"\x0c\xdb(\x3a\x2a|\x20\xde)", data)]
    if starts == [0] and len(raw) >= 16:
        raw[4:12] = struct.pack("<Q", len(raw))
    for start in starts:
        end = start + int.from_bytes(raw[start + 4 : start + 12], "little")
        if start + 16 <= end <= len(raw):
            raw[end - 4 : end] = struct.pack("<I", checksums.crc32c(bytes(raw[start : end - 4])))
    return bytes(raw)


def repair_table(data):
    """Give each block that the footer or the index block names the CRC of its bytes."""
    raw = bytearray(data)

    def repair(handle):
        start = handle.varint()
        end = start + handle.varint()
        if end + 5 <= len(raw):
            raw[end + 1 : end + 5] = masked_crc(raw[start : end + 1])
        return bytes(raw[start:end])

    with contextlib.suppress(Malformed):
        footer = Cursor(InMemory(data[-48:]))
        repair(footer)
        index = Cursor(InMemory(repair(footer)))
        while index.left > 8:
            _, own, size = index.varint(), index.varint(), index.varint()
            index.skip(own)
            repair(Cursor(InMemory(index.take(size))))
    return bytes(raw)


@dataclasses.dataclass(frozen=True)
class Case:
    """A sample with one part singled out."""

    sample: str
    seed: bytes
    files_with: Callable
    """Gives the sample's files, with other bytes in place of that part."""


@dataclasses.dataclass(frozen=True)
class Target:
    samples: tuple
    parts: tuple = ("*",)
    """Patterns for the files to mutate or, with `in_zip`, for the members."""
    repair: Callable = bytes
    in_zip: bool = False

    def cases(self):
        names = [name for name in self.samples if not samples.lacking(name)]
        return [case for name in names for case in self._cases(samples.get(name))]

    def _cases(self, sample):
        name, parts = sample.path.name, sample.files()
        if self.in_zip:
            with zipfile.ZipFile(sample.path) as archive:
                parts = {member: archive.read(member) for member in archive.namelist()}
        for part, seed in parts.items():
            if len(seed) <= _LARGEST_SEED and any(fnmatch.fnmatch(part, p) for p in self.parts):

                def files_with(data, part=part):
                    changed = parts | {part: self.repair(data)}
                    return {name: zipped(changed)} if self.in_zip else changed

                yield Case(name, seed, files_with)


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


_PICKLES = ("variety.pt", "wrapped.pt", "module.pt", "scripted.pt", "trained.ckpt")
TARGETS = {
    "pickle": Target(_PICKLES, ("*/data.pkl",), in_zip=True),
    "legacy": Target(("legacy.pt", "legacy_module.pt", "legacy_protocol1.pt", "legacy_python2.pt")),
    "zip": Target(("state.pt", "deflated.pt", "zip64.pt", "version_first.ckpt", "deflated.npz")),
    "npz": Target(("stored.npz",), in_zip=True),
    "safetensors": Target(("model.safetensors", "safetensors_shards")),
    "msgpack": Target(("flax.msgpack", "chunked.msgpack")),
    "t5x": Target(("checkpoint_7",), ("*/checkpoint",)),
    "sds": Target(("files.sds",)),
    "tensorflow": Target(
        ("bundle", "bundle_snappy", "tf_objects", "tf_sliced"), ("*.index",), repair_table
    ),
    "ocdbt": Target(("ocdbt_uncompressed",), ("*.ocdbt", "*/d/*"), repair_ocdbt),
    "zarr": Target(("zarr2", "zarr3_sharded"), ("*/w/*",)),
    "dcp": Target(("dcp",), ("*/.metadata",)),
    "orbax": Target(("orbax_files", "several_items/3"), ("*METADATA",)),
}


class MemoryStore(Store):
    def __init__(self, files):
        self.files = {f"/{name}": data for name, data in files.items()}

    def read(self, info, start, into):
        for view in into:
            view[:] = self.files[info.key][start : start + len(view)]
            start += len(view)

    def list(self, prefix, recursive, page, limit):
        rests = [key.removeprefix(prefix) for key in self.files if key.startswith(prefix)]
        deep = set() if recursive else {rest for rest in rests if "/" in rest}
        keys = [prefix + rest for rest in rests if rest not in deep]
        folders = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in deep})
        return Page([ObjectInfo(key, len(self.files[key]), "1", 0) for key in keys], folders, None)


def parse(name, files):
    """Ask everything of a checkpoint in memory, and say whether it passed its checks.

    Any error but the parsers' own is a finding.
    """
    with contextlib.suppress(Malformed, NotACheckpoint):
        if name in files:
            checkpoint, prefix = registry.recognise_file(InMemory(files[name])), name
        else:
            place = Place.of(f"/{name}", Options(concurrency=1))
            place._store = PerProcess(lambda: MemoryStore(files))
            checkpoint, prefix = registry.recognise_folder(Folder(place)), f"{name}/"
        checkpoint.check_whole()
        with contextlib.suppress(Malformed):
            checkpoint.tensors()
        for file, check in checkpoint.checks():
            check.run(InMemory(files[prefix + file]).read)
        return True
    return False
