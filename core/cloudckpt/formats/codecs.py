"""Decompressing in small pieces, whatever the data claims about its size."""

import gzip
import zlib
from collections.abc import Iterator
from typing import Any

from cloudckpt.formats.base import Malformed, OverLimit
from cloudckpt.formats.data import Data, File
from cloudckpt.options import MIB

KNOWN = (None, "gzip", "zstd")


def pieces(data: Data, codec: str | None) -> Iterator[bytes]:
    """Raises if a checksum that the codec keeps does not match."""
    import zstandard

    file = File(data, budget=1 << 62)
    stream: Any = file
    if codec == "gzip":
        stream = gzip.GzipFile(fileobj=file)
    elif codec == "zstd":
        stream = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
    try:
        while piece := stream.read(MIB):
            yield piece
    except (zstandard.ZstdError, zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise Malformed(f"its {codec} stream is damaged ({error})") from None


def decoded(data: Data, codec: str | None, limit: int) -> bytes:
    parts, size = [], 0
    for piece in pieces(data, codec):
        size += len(piece)
        if size > limit:
            raise OverLimit("the size that it decompresses to", limit)
        parts.append(piece)
    return b"".join(parts)


def checksum_name(head: bytes, codec: str | None) -> str | None:
    """What vouches for a stream that starts with these bytes. In zstd that is optional."""
    if codec == "zstd" and len(head) > 4 and head[4] & 4:
        return "zstd XXH64"
    return "gzip CRC-32" if codec == "gzip" else None
