"""An HTTP proxy that records requests and injects faults.

    with Proxy(server.endpoint) as proxy:
        os.environ.update(server.env(proxy.endpoint))
        proxy.rule = once(lambda request: request.method == "PUT", LoseReply())

The Host header passes through unchanged, so request signatures stay valid.
"""

import contextlib
import io
import socket
import ssl
import struct
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from tests.servers import wire
from tests.servers.exchange import Abort, Exchange, Request, Response
from tests.servers.faults import (
    After,
    CorruptReply,
    CorruptRequest,
    Delay,
    Fault,
    Hold,
    LoseReply,
    Reset,
    Rewrite,
    Rule,
    Stall,
    StallBody,
    Status,
    Trickle,
    TruncateReply,
    always,
    first_of,
    nth,
    once,
)

__all__ = [
    "After",
    "CorruptReply",
    "CorruptRequest",
    "Delay",
    "Fault",
    "Hold",
    "LoseReply",
    "Proxy",
    "Request",
    "Reset",
    "Response",
    "Rewrite",
    "Stall",
    "StallBody",
    "Status",
    "Trickle",
    "TruncateReply",
    "always",
    "first_of",
    "nth",
    "once",
]

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Proxy:
    """Stands in front of a plain-HTTP server until it is closed.

    `rule` sees each request once its body has been read, and may return a fault.
    `early_rule` sees the headers alone, and may return Reset, Stall or Status, which strikes
    when half of the body has arrived. Rules run concurrently, each on its connection's thread.
    An exception in a rule resets that connection and is raised again by `close`.
    """

    def __init__(self, upstream: str, tls: bool = False) -> None:
        self.rule: Rule | None = None
        self.early_rule: Rule | None = None
        self.requests: list[Request] = []
        self.connections = 0
        self.ca_file: str | None = None
        self._upstream = urlsplit(upstream)
        self._resources = contextlib.ExitStack()
        self._tls = self._make_tls_context() if tls else None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()
        self._workers: list[threading.Thread] = []
        self._errors: list[BaseException] = []
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._resources.enter_context(self._listener)
        self.port: int = self._listener.getsockname()[1]
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._acceptor = threading.Thread(target=self._accept, name="proxy", daemon=True)
        self._acceptor.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Cut every connection and wait for the proxy's threads."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            for connection in self._sockets:
                _interrupt(connection)
        # Closing a listener does not wake accept(); a connection does.
        with self._resources, socket.create_connection(("127.0.0.1", self.port)):
            self._acceptor.join()
        for worker in self._workers:
            worker.join()
        if self._errors:
            raise self._errors[0]

    def _make_tls_context(self) -> ssl.SSLContext:
        import trustme

        authority = trustme.CA()
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="proxy-"))
        self.ca_file = str(Path(folder, "ca.pem"))
        authority.cert_pem.write_to_path(self.ca_file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
        return context

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            if self._closed.is_set():
                client.close()
                return
            self.connections += 1
            worker = threading.Thread(target=self._serve, args=(client,), name="proxy", daemon=True)
            worker.start()
            self._workers = [*filter(threading.Thread.is_alive, self._workers), worker]

    def _serve(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client:
            if self._tls:
                client = self._tls.wrap_socket(
                    client, server_side=True, do_handshake_on_connect=False
                )
            with self._tracked(client), client.makefile("rb") as stream:
                try:
                    while self._handle(client, stream):
                        pass
                except BaseException as error:
                    if not isinstance(error, ConnectionError | ssl.SSLError):
                        self._errors.append(error)
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def _handle(self, client: socket.socket, stream: io.BufferedIOBase) -> bool:
        """Deal with one request, and say whether another may follow."""
        request = Request.of(*wire.read_request_head(stream))
        body = wire.Body(stream, request.headers)
        request.body_size = body.length or 0
        self.requests.append(request)
        exchange = Exchange(request, client, self._connect, self._closed)
        early_fault = _consult(self.early_rule, request)
        if request.headers.lists("Expect", "100-continue"):
            client.sendall(wire.CONTINUE)
        if early_fault:
            _strike_early(early_fault, exchange, body)
            return False
        try:
            request.body = bytearray(body.read_all())
            request.body_size = len(request.body)
            if fault := _consult(self.rule, request):
                fault.apply(exchange)
            else:
                exchange.relay(exchange.forward())
        finally:
            request.body = None
        return not request.headers.lists("Connection", "close")

    def _connect(self) -> contextlib.AbstractContextManager[socket.socket]:
        # One connection a request: a reused one may have been closed by the server meanwhile.
        address = (self._upstream.hostname, self._upstream.port or 80)
        return self._tracked(socket.create_connection(address))

    @contextlib.contextmanager
    def _tracked(self, connection: socket.socket) -> Iterator[socket.socket]:
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                if self._closed.is_set():
                    raise Abort
                self._sockets.add(connection)
            try:
                yield connection
            finally:
                with self._lock:
                    self._sockets.discard(connection)


def _consult(rule: Rule | None, request: Request) -> Fault | None:
    return rule(request) if rule else None


def _strike_early(fault: Fault, exchange: Exchange, body: wire.Body) -> None:
    if not isinstance(fault, Reset | Stall | Status):
        raise TypeError(f"early_rule cannot return {fault}, which needs the whole request.")
    body.read(1 if body.length is None else body.length // 2)
    fault.apply(exchange)
    body.discard()  # Closing on unread data would reset the connection under the answer.


def _interrupt(connection: socket.socket) -> None:
    # SSLSocket.shutdown would drop the TLS state under the thread that is using it.
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
