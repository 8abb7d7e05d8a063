"""SDS: a dataset's files, one after the other, behind an index."""

import struct

import numpy as np

from cloudckpt.formats.base import MAX_HEADER, Checkpoint, Format, Malformed, OverLimit, TensorInfo
from cloudckpt.formats.data import Data

MAGIC = b"SDS\n"
_START = struct.Struct("<4sQBBQ")


class SdsArchive(Checkpoint):
    format = Format.SDS
    reason = "it starts with SDS's magic"

    def __init__(self, data: Data) -> None:
        self.data = data

    def check_whole(self) -> None:
        head = self.data.read(0, _START.size)
        if len(head) < _START.size or 12 + _START.unpack(head)[1] > self.data.size:
            raise Malformed("it ends inside its index")
        _, header, size_width, name_width, count = _START.unpack(head)
        if {size_width, name_width} - {1, 2, 4, 8} or 10 + count * (
            size_width + name_width
        ) > header:
            raise Malformed("its index is impossible")
        if count * size_width > MAX_HEADER:
            raise OverLimit("the size of its index", MAX_HEADER)
        sizes = np.frombuffer(self.data.read(_START.size, count * size_width), np.uint8)
        # Byte by byte, so that no sum can wrap around.
        sums = sizes.reshape(count, size_width).sum(axis=0, dtype=np.uint64)
        total = 12 + header + sum(int(part) << 8 * place for place, part in enumerate(sums))
        if total != self.data.size:
            raise Malformed(f"it has {self.data.size:,} bytes, not {total:,}")

    def tensors(self) -> dict[str, TensorInfo]:
        return {}
