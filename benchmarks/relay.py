"""A TCP relay with the shape of a bucket: slow connections, a faster total, and late replies.

Bytes move from socket to pipe to socket with `os.splice` and never enter Python. One thread
serves every connection. Linux only.
"""

import contextlib
import fcntl
import heapq
import os
import select
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

CHUNK = 256 * 1024
# A saturated lane is served in batches this far apart, which saves wake-ups.
BATCH_SECONDS = 0.008
# Time that the relay loses to the scheduler is made up, to this limit.
CATCH_UP_SECONDS = 0.05

_SPLICE = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


@dataclass(frozen=True)
class Shape:
    """Rates are in bytes a second, and hold for each direction separately."""

    per_connection: float = 20e6
    total: float = 200e6
    delay: float = 0.020


class _Lane:
    """One direction of the link. Of the flows that are due, the least served goes first."""

    def __init__(self) -> None:
        self.due = 0.0
        self.moved = 0
        self._level = 0  # How well served the flows at the front are.
        self._early: list[tuple[float, int, _Flow]] = []
        self._ready: list[tuple[int, int, _Flow]] = []

    def add(self, flow: "_Flow") -> None:
        heapq.heappush(self._early, (flow.due, id(flow), flow))

    def take(self, now: float) -> "_Flow | None":
        """Remove and return the flow whose turn it is, if both rates allow one."""
        while self._early and self._early[0][0] <= now:
            due, _, flow = heapq.heappop(self._early)
            if not self._ready:  # However long the lane was idle, it may burst only one batch.
                self.due = max(self.due, min(due, now - BATCH_SECONDS))
            flow.served = max(flow.served, self._level - CHUNK)
            heapq.heappush(self._ready, (flow.served, id(flow), flow))
        if not self._ready or self.due > now:
            return None
        served, _, flow = heapq.heappop(self._ready)
        self._level = max(self._level, served)
        return flow

    def next_turn(self) -> float:
        if self._ready:
            return self.due + (BATCH_SECONDS if len(self._ready) > 1 else 0)
        return self._early[0][0] if self._early else float("inf")


class _Flow:
    """One direction of a connection: either queued in its lane, or waiting on one socket."""

    opposite: "_Flow"

    def __init__(self, source: socket.socket, sink: socket.socket, lane: _Lane) -> None:
        self.source, self.sink, self.lane = source, sink, lane
        self.pipe_out, self.pipe_in = os.pipe()
        with contextlib.suppress(PermissionError):  # Past the user's pipe quota, chunks shrink.
            fcntl.fcntl(self.pipe_in, fcntl.F_SETPIPE_SZ, 2 * CHUNK)
        self.due = 0.0
        self.served = 0
        self.in_pipe = 0
        self.waits_for = 0
        self.owes_reply = False
        self.ended = False


class Relay:
    """Forwards connections from a free loopback port to `upstream_port`."""

    def __init__(self, upstream_port: int, shape: Shape) -> None:
        self._upstream = ("127.0.0.1", upstream_port)
        self._shape = shape
        self._up, self._down = _Lane(), _Lane()
        self._requests = self._connections = 0
        self._poller = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._flows: dict[int, _Flow] = {}
        self._watched: set[int] = set()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        self.on_readable(self._listener.fileno(), self._accept)

    def counters(self) -> dict[str, float]:
        return {
            "bytes_up": self._up.moved,
            "bytes_down": self._down.moved,
            "requests": self._requests,
            "connections": self._connections,
            "cpu": time.process_time(),
        }

    def on_readable(self, fd: int, callback: Callable[[], None]) -> None:
        self._readers[fd] = callback
        self._poller.register(fd, select.EPOLLIN)

    def serve_forever(self) -> None:
        while True:
            wake_at = min(self._up.next_turn(), self._down.next_turn())
            for fd, events in self._poller.poll(min(max(wake_at - time.monotonic(), 0), 60)):
                self._readers.get(fd, partial(self._wake, fd, events))()
            self._serve(self._up)
            self._serve(self._down)

    def _accept(self) -> None:
        client, _ = self._listener.accept()
        try:
            server = socket.create_connection(self._upstream)
        except OSError:
            client.close()
            return
        self._connections += 1
        up, down = _Flow(client, server, self._up), _Flow(server, client, self._down)
        up.opposite, down.opposite = down, up
        for flow in (up, down):
            flow.source.setblocking(False)
            flow.source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Left to grow, this buffer would swallow whole parts and hide the rate from senders.
            flow.source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * CHUNK)
            self._flows[flow.source.fileno()] = flow
            self._wait(flow, select.EPOLLIN)

    def _wait(self, flow: _Flow, event: int) -> None:
        flow.waits_for = event
        self._watch(flow if event == select.EPOLLIN else flow.opposite)

    def _watch(self, reader: _Flow) -> None:
        """Poll the socket that `reader` reads for whatever the two flows await from it."""
        fd = reader.source.fileno()
        events = reader.waits_for & select.EPOLLIN | reader.opposite.waits_for & select.EPOLLOUT
        if events:
            (self._poller.modify if fd in self._watched else self._poller.register)(fd, events)
            self._watched.add(fd)
        elif fd in self._watched:  # Even an empty mask would keep reporting a hang-up.
            self._poller.unregister(fd)
            self._watched.remove(fd)

    def _wake(self, fd: int, events: int) -> None:
        reader = self._flows[fd]
        broken = events & (select.EPOLLERR | select.EPOLLHUP)
        for flow, event in ((reader, select.EPOLLIN), (reader.opposite, select.EPOLLOUT)):
            if flow.waits_for == event and (broken or events & event):
                flow.waits_for = 0
                self._enqueue(flow)
        self._watch(reader)

    def _enqueue(self, flow: _Flow) -> None:
        now = time.monotonic()
        flow.due = max(flow.due, now)
        if flow.owes_reply and not flow.in_pipe:
            flow.owes_reply = False
            flow.due = max(flow.due, flow.opposite.due) + self._shape.delay
            self._requests += 1
        flow.lane.add(flow)

    def _serve(self, lane: _Lane) -> None:
        now = time.monotonic()
        while flow := lane.take(now):
            try:
                self._take_turn(flow, now)
            except BlockingIOError:
                self._wait(flow, select.EPOLLOUT if flow.in_pipe else select.EPOLLIN)
            except OSError:
                self._end(flow)

    def _take_turn(self, flow: _Flow, now: float) -> None:
        if not flow.in_pipe:
            if flow.owes_reply:  # The delay runs from the moment that the reply appears.
                raise BlockingIOError
            flow.in_pipe = os.splice(flow.source.fileno(), flow.pipe_in, CHUNK, flags=_SPLICE)
            if not flow.in_pipe:
                self._end(flow)
                return
        sent = os.splice(flow.pipe_out, flow.sink.fileno(), flow.in_pipe, flags=_SPLICE)
        flow.in_pipe -= sent
        self._charge(flow, sent, now)
        flow.lane.add(flow)

    def _charge(self, flow: _Flow, size: int, now: float) -> None:
        lane, earliest = flow.lane, now - CATCH_UP_SECONDS
        flow.due = max(flow.due, earliest) + size / self._shape.per_connection
        lane.due = max(lane.due, earliest) + size / self._shape.total
        flow.served += size
        lane.moved += size
        if lane is self._up:
            flow.opposite.owes_reply = True

    def _end(self, flow: _Flow) -> None:
        """Pass the end of one direction on, and free the connection once both have ended."""
        flow.ended = True
        with contextlib.suppress(OSError):
            flow.sink.shutdown(socket.SHUT_WR)
        if flow.opposite.ended:
            for each in (flow, flow.opposite):
                del self._flows[each.source.fileno()]
                each.source.close()
                os.close(each.pipe_in)
                os.close(each.pipe_out)
