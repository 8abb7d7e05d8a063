"""The link itself: bare sockets check that it has the shape that the other suites assume."""

import socket
import socketserver
import statistics
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from benchmarks import link
from benchmarks.harness import Bench
from benchmarks.relay import Shape
from benchmarks.report import Column, Report, Target

_SECONDS = 3
_TOLERANCE = 0.01
_HEADER = struct.Struct("!QQ")  # How many bytes follow, and how many to send back.
_BLOCK = memoryview(bytes(1 << 20))

_COLUMNS = (
    Column("rate", "Rate", "MB/s"),
    Column("spread", "First to last finish", "ms"),
    Column("link_cpu", "Link's share of a core", "%"),
    Column("round_trip", "Round trip", "ms"),
)


def run(bench: Bench) -> Report:
    report = Report("The link", _COLUMNS)
    report.notes.append("Rates leave out the one reply delay of each transfer.")
    if (shape := bench.shape) is None:
        return report
    with _server() as port, link.start(port, shape) as relay:
        report.record("", "ping", "empty requests", {"round_trip": _round_trip(relay)})
        for connections in (1, 16, 32):
            for direction in ("up", "down"):
                label = f"{connections} × {direction}"
                expected = min(shape.total, connections * shape.per_connection)
                size = int(expected * _SECONDS / connections)
                up, down = (size, 1) if direction == "up" else (0, size)
                figures = _saturate(relay, shape, connections, up, down)
                report.record("", label, label, figures)
                error = abs(figures["rate"] - expected)
                text = f"Error in the link's rate, {label}"
                report.targets.append(Target("", text, _COLUMNS[0], error, expected, _TOLERANCE))
    return report


def _round_trip(relay: link.Link) -> float:
    with socket.create_connection(("127.0.0.1", relay.port)) as peer:
        return statistics.median(-time.monotonic() + _exchange(peer, 0, 1) for _ in range(15))


def _saturate(
    relay: link.Link, shape: Shape, connections: int, up: int, down: int
) -> dict[str, float]:
    with ExitStack() as stack, ThreadPoolExecutor(connections) as pool:
        address = ("127.0.0.1", relay.port)
        peers = [stack.enter_context(socket.create_connection(address)) for _ in range(connections)]
        list(pool.map(lambda peer: _exchange(peer, 0, 1), peers))  # Starts every thread.
        before, start = relay.traffic(), time.monotonic()
        ends = list(pool.map(lambda peer: _exchange(peer, up, down), peers))
    seconds = max(ends) - start - shape.delay
    return {
        "rate": connections * (up + down) / seconds,
        "spread": max(ends) - min(ends),
        "link_cpu": (relay.traffic() - before).cpu / seconds,
    }


def _exchange(peer: socket.socket, up: int, down: int) -> float:
    """Make one request, and return the time at which its reply ended."""
    peer.sendall(_HEADER.pack(up, down))
    _send(peer, up)
    _discard(peer, down)
    return time.monotonic()


def _send(peer: socket.socket, size: int) -> None:
    for offset in range(0, size, len(_BLOCK)):
        peer.sendall(_BLOCK[: size - offset])


def _discard(peer: socket.socket, size: int) -> None:
    buffer = bytearray(len(_BLOCK))
    while size:
        if not (count := peer.recv_into(buffer, min(size, len(buffer)), socket.MSG_WAITALL)):
            raise ConnectionError("The link closed a connection in the middle of a transfer.")
        size -= count


class _Handler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        while header := self.request.recv(_HEADER.size, socket.MSG_WAITALL):
            up, down = _HEADER.unpack(header)
            _discard(self.request, up)
            _send(self.request, down)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


@contextmanager
def _server() -> Iterator[int]:
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
