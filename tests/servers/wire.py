"""HTTP/1.1 framing. Unlike http.server, it never takes a message cut short for a whole one."""

import http
import io
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from urllib.parse import parse_qsl

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
_MAX_LINE = 65536


class BrokenMessage(ConnectionError):
    """The peer hung up or sent something that is not HTTP."""


class Headers(MutableMapping[str, str]):
    """Case-insensitive headers that keep their spelling and order."""

    def __init__(self, items: Mapping[str, str] | Iterable[tuple[str, str]] = ()) -> None:
        self._items: dict[str, tuple[str, str]] = {}
        self.update(items)

    def __getitem__(self, name: str) -> str:
        return self._items[name.lower()][1]

    def __setitem__(self, name: str, value: str) -> None:
        self._items[name.lower()] = (name, value)

    def __delitem__(self, name: str) -> None:
        del self._items[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._items.values())

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(dict(self))

    def lists(self, name: str, token: str) -> bool:
        """Whether a comma-separated header holds this token."""
        return token in re.split(r"[,;\s]+", self.get(name, "").lower())


class Body:
    """The body that follows a head, whether sized or chunked."""

    def __init__(self, stream: io.BufferedIOBase, headers: Headers) -> None:
        self._stream = stream
        self._more_chunks = headers.lists("Transfer-Encoding", "chunked")
        self._in_chunk = False
        self.is_framed = self._more_chunks or "Content-Length" in headers
        self.length = None if self._more_chunks else _size(headers.get("Content-Length", "0"), 10)
        self._left = self.length or 0

    def read(self, limit: int = 1 << 20) -> bytes:
        """Up to `limit` bytes; empty only at the end."""
        if not self._left and self._more_chunks:
            self._start_chunk()
        wanted = min(limit, self._left)
        data = self._stream.read(wanted)
        if len(data) < wanted:
            raise BrokenMessage("the body was cut short")
        self._left -= wanted
        return data

    def read_all(self) -> bytes:
        return b"".join(iter(self.read, b""))

    def discard(self) -> int:
        """Skip the rest, and return how many bytes that was."""
        return sum(map(len, iter(self.read, b"")))

    def _start_chunk(self) -> None:
        if self._in_chunk and _read_line(self._stream):
            raise BrokenMessage("a chunk is longer than it said")
        self._in_chunk = True
        self._left = _size(_read_line(self._stream).partition(";")[0], 16)
        if not self._left:
            self._more_chunks = False
            _read_headers(self._stream)


def read_request_head(stream: io.BufferedIOBase) -> tuple[str, str, Headers]:
    """The method, target and headers of the next request."""
    line = _read_line(stream)
    if not (match := re.fullmatch(r"([A-Z]+) ([^ ]+) HTTP/1\.[01]", line)):
        raise BrokenMessage(f"bad request line {line!r}")
    return match[1], match[2], _read_headers(stream)


def read_reply_head(stream: io.BufferedIOBase) -> tuple[int, Headers]:
    """The status and headers of the next final reply."""
    while True:
        line = _read_line(stream)
        if not (match := re.match(r"HTTP/1\.([01]) (\d{3})", line)):
            raise BrokenMessage(f"bad status line {line!r}")
        status, headers = int(match[2]), _read_headers(stream)
        if match[1] == "0":
            headers.setdefault("Connection", "close")
        if status >= 200:
            return status, headers


def request_head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    return _head(f"{method} {target} HTTP/1.1", headers)


def reply_head(status: int, headers: Mapping[str, str]) -> bytes:
    try:
        reason = http.HTTPStatus(status).phrase
    except ValueError:
        reason = "Unknown"
    return _head(f"HTTP/1.1 {status} {reason}", headers)


def split_target(target: str) -> tuple[str, dict[str, str]]:
    """The path, still percent-encoded, and the decoded query."""
    path, _, query = target.partition("?")
    return path, dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))


def _head(first_line: str, headers: Mapping[str, str]) -> bytes:
    lines = [first_line, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(re.sub(r"[\r\n]", " ", line) for line in lines).encode(
        errors="surrogateescape"
    )


def _read_headers(stream: io.BufferedIOBase) -> Headers:
    headers = Headers()
    while line := _read_line(stream):
        name, _, value = line.partition(":")
        value = value.strip(" \t")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    return headers


def _read_line(stream: io.BufferedIOBase) -> str:
    line = stream.readline(_MAX_LINE)
    if not line.endswith(b"\n"):
        raise BrokenMessage("the connection ended")
    return line.rstrip(b"\r\n").decode(errors="surrogateescape")


def _size(text: str, base: int) -> int:
    if not re.fullmatch("[0-9]+" if base == 10 else "[0-9a-fA-F]+", text):
        raise BrokenMessage(f"bad length {text!r}")
    return int(text, base)
