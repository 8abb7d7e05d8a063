"""One request on its way through the proxy, and what can be done with it."""

import contextlib
import dataclasses
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from urllib.parse import unquote

from tests.servers import wire


class Abort(ConnectionError):
    """Ends the client's connection with a TCP reset."""


@dataclasses.dataclass(eq=False)
class Request:
    """A request as the client sent it. A rule may change `target`, `headers` and `body`."""

    method: str
    target: str  # As on the wire.
    path: str  # Percent-decoded, without the query.
    query: dict[str, str]
    headers: wire.Headers
    body_size: int = 0
    status: int | None = None  # Of the reply, even a lost one; None while there is none.
    reply_size: int = 0  # Bytes of reply body passed to the client.
    body: bytearray | None = dataclasses.field(default=None, repr=False)  # Dropped once handled.

    @classmethod
    def of(cls, method: str, target: str, headers: wire.Headers) -> "Request":
        path, query = wire.split_target(target)
        return cls(method, target, unquote(path), query, headers)


@dataclasses.dataclass
class Response:
    """A whole reply. Its Content-Length is set from the body when it is relayed."""

    status: int
    headers: wire.Headers
    body: bytes = b""


@dataclasses.dataclass
class Exchange:
    request: Request
    client: socket.socket
    connect: Callable[[], AbstractContextManager[socket.socket]]
    closed: threading.Event

    def forward(self) -> Response:
        """Pass the request to the server and return its reply."""
        with self.connect() as server, server.makefile("rb") as stream:
            # A server may refuse a request, and hang up, before it has read the body.
            with contextlib.suppress(ConnectionError):
                self._send_request(server)
            status, headers = wire.read_reply_head(stream)
            self.request.status = status
            if not self._has_body(status):
                return Response(status, headers)
            body = wire.Body(stream, headers)
            return Response(status, headers, body.read_all() if body.is_framed else stream.read())

    def relay(self, response: Response) -> None:
        head, body = self._frame(response)
        self._send_reply(response.status, head, body)

    def relay_half(self, response: Response) -> None:
        """Send half of the body, or half of the head if there is no body."""
        head, body = self._frame(response)
        head = head if body else head[: len(head) // 2]
        self._send_reply(response.status, head, body[: len(body) // 2])

    def relay_slowly(self, response: Response) -> None:
        head, body = self._frame(response)
        self._send_reply(response.status, head, b"")
        for at in range(len(body)):
            self.client.sendall(body[at : at + 1])
            self.pause(0.02)

    def stall(self) -> None:
        """Stay silent until the client hangs up or the proxy closes."""
        if self.request.body is None:
            self.closed.wait()  # Reading would let a half-sent request go on.
        else:
            while self.client.recv(1 << 16):
                pass
        raise Abort

    def pause(self, seconds: float) -> None:
        if self.closed.wait(seconds):
            raise Abort

    def _has_body(self, status: int) -> bool:
        return self.request.method != "HEAD" and status not in (204, 304)

    def _send_request(self, server: socket.socket) -> None:
        request = self.request
        headers, body = wire.Headers(request.headers), request.body or b""
        headers.pop("Expect", None)
        if isinstance(self.client, ssl.SSLSocket):
            headers["X-Forwarded-Proto"] = "https"
        if headers.lists("Transfer-Encoding", "chunked"):
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        elif body or "Content-Length" in headers:
            headers["Content-Length"] = str(len(body))
        server.sendall(wire.request_head(request.method, request.target, headers))
        server.sendall(body)

    def _frame(self, response: Response) -> tuple[bytes, bytes]:
        headers, body = wire.Headers(response.headers), b""
        for name in ("Connection", "Keep-Alive", "Transfer-Encoding"):
            headers.pop(name, None)
        if self.request.body is None or self.request.headers.lists("Connection", "close"):
            headers["Connection"] = "close"
        if self._has_body(response.status):
            body = response.body
            headers["Content-Length"] = str(len(body))
        return wire.reply_head(response.status, headers), body

    def _send_reply(self, status: int, head: bytes, body: bytes) -> None:
        self.request.status, self.request.reply_size = status, len(body)
        self.client.sendall(head)
        self.client.sendall(body)
