"""Object data: immutable files that objects share, and their checksums."""

import base64
import contextlib
import dataclasses
import itertools
import queue
import socket
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from awscrt.checksums import combine_crc32c, crc32c

from tests.servers.gcs.messages import Refusal
from tests.servers.wire import Body, Headers

_PIECE = 1 << 20


@dataclasses.dataclass(eq=False)
class _File:
    path: Path
    size: int = 0


@dataclasses.dataclass(frozen=True)
class Content:
    """A run of files. Whoever holds it can read it, whatever has happened to the object."""

    files: tuple[_File, ...] = ()
    size: int = 0
    crc: int = 0
    md5: bytes | None = None

    @classmethod
    def join(cls, pieces: Iterable["Content"]) -> "Content":
        files: list[_File] = []
        size = crc = 0
        for piece in pieces:
            files += piece.files
            size += piece.size
            crc = combine_crc32c(crc, piece.crc, piece.size)
        return cls(tuple(files), size, crc)

    @property
    def hashes(self) -> dict[str, str]:
        """Base64 digests, under their names in x-goog-hash."""
        digests = {"crc32c": self.crc.to_bytes(4, "big"), "md5": self.md5}
        return {name: base64.b64encode(raw).decode() for name, raw in digests.items() if raw}

    @property
    def hash_header(self) -> str:
        return ",".join(f"{name}={digest}" for name, digest in self.hashes.items())

    def verify(self, declared: Mapping[str, str]) -> None:
        actual = self.hashes
        for name, label in (("crc32c", "CRC32C"), ("md5", "MD5 hash")):
            if name in declared and declared[name] != actual.get(name):
                raise Refusal(
                    400,
                    "BadDigest",
                    f'Provided {label} "{declared[name]}" doesn\'t match'
                    f' calculated {label} "{actual.get(name)}".',
                )

    def read(self) -> bytes:
        return b"".join(file.path.read_bytes() for file in self.files)

    def send(self, connection: socket.socket, start: int, stop: int) -> None:
        offset = 0
        for file in self.files:
            first, last = max(start - offset, 0), min(stop - offset, file.size)
            if first < last:
                with file.path.open("rb", buffering=0) as source:
                    connection.sendfile(source, first, last - first)
            offset += file.size


class Spool:
    """Writes data to numbered files, and removes each once nothing refers to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = itertools.count()
        self._unused: queue.SimpleQueue[Path] = queue.SimpleQueue()
        threading.Thread(target=self._reclaim, name="reclaim", daemon=True).start()

    def write(self, pieces: Iterable[bytes | memoryview], md5: Any = None) -> Content:
        """Store the pieces. MD5 is slow, so it is computed only if a hasher is given."""
        file = _File(self._folder / str(next(self._numbers)))
        weakref.finalize(file, self._unused.put, file.path)
        crc = 0
        with file.path.open("wb") as target:
            for piece in pieces:
                file.size += target.write(piece)
                crc = crc32c(piece, crc)
                if md5:
                    md5.update(piece)
        return Content((file,), file.size, crc, md5.digest() if md5 else None)

    def _reclaim(self) -> None:
        while True:
            with contextlib.suppress(FileNotFoundError):
                self._unused.get().unlink()


def pieces(body: Body, limit: int = 1 << 63) -> Iterator[bytes]:
    """The next `limit` bytes of an upload's body."""
    if not body.is_framed:
        raise Refusal(411, "MissingContentLength", "An upload needs a Content-Length header.")
    while piece := body.read(min(limit, _PIECE)):
        limit -= len(piece)
        yield piece


def declared_hashes(headers: Headers) -> dict[str, str]:
    declared = {"md5": headers["Content-MD5"]} if "Content-MD5" in headers else {}
    for entry in filter(None, headers.get("x-goog-hash", "").split(",")):
        name, _, digest = entry.strip().partition("=")
        if name not in ("crc32c", "md5"):
            raise Refusal(400, "InvalidDigest", f"Invalid x-goog-hash entry {entry!r}.")
        declared[name] = digest
    return declared
