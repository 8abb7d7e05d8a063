"""What the proxy can do to a request, and rules that choose which request."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Protocol

from tests.servers.exchange import Abort, Exchange, Request, Response
from tests.servers.wire import Headers


class Fault(Protocol):
    def apply(self, exchange: Exchange) -> None: ...


Rule = Callable[[Request], Fault | None]


@dataclasses.dataclass(frozen=True)
class Reset:
    """Reset the connection without forwarding."""

    def apply(self, exchange: Exchange) -> None:
        raise Abort


@dataclasses.dataclass(frozen=True)
class Status:
    """Answer without forwarding."""

    code: int
    body: bytes = b""
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def apply(self, exchange: Exchange) -> None:
        exchange.relay(Response(self.code, Headers(self.headers), self.body))


@dataclasses.dataclass(frozen=True)
class Stall:
    """Neither forward nor answer."""

    def apply(self, exchange: Exchange) -> None:
        exchange.stall()


@dataclasses.dataclass(frozen=True)
class StallBody:
    """Forward, relay half of the reply, then fall silent."""

    def apply(self, exchange: Exchange) -> None:
        exchange.relay_half(exchange.forward())
        exchange.stall()


@dataclasses.dataclass(frozen=True)
class Trickle:
    """Forward, and relay the reply's body a byte at a time: never silent, and never done."""

    def apply(self, exchange: Exchange) -> None:
        exchange.relay_slowly(exchange.forward())


@dataclasses.dataclass(frozen=True)
class Delay:
    """Forward late, even if the client has given up by then."""

    seconds: float

    def apply(self, exchange: Exchange) -> None:
        exchange.pause(self.seconds)
        exchange.relay(exchange.forward())


@dataclasses.dataclass(frozen=True)
class Hold:
    """Forward once the event is set, even if the client has given up by then."""

    event: threading.Event

    def apply(self, exchange: Exchange) -> None:
        while not self.event.is_set():
            exchange.pause(0.005)
        exchange.relay(exchange.forward())


@dataclasses.dataclass(frozen=True)
class CorruptRequest:
    """Change the middle byte of the request's body, if it has one."""

    def apply(self, exchange: Exchange) -> None:
        exchange.request.body = _damaged(exchange.request.body or b"")
        exchange.relay(exchange.forward())


@dataclasses.dataclass(frozen=True)
class CorruptReply:
    """Change the middle byte of the reply's body, if it has one."""

    def apply(self, exchange: Exchange) -> None:
        response = exchange.forward()
        response.body = bytes(_damaged(response.body))
        exchange.relay(response)


@dataclasses.dataclass(frozen=True)
class TruncateReply:
    """Forward, relay half of the reply, then reset."""

    def apply(self, exchange: Exchange) -> None:
        exchange.relay_half(exchange.forward())
        raise Abort


@dataclasses.dataclass(frozen=True)
class LoseReply:
    """Let the server act, then reset."""

    def apply(self, exchange: Exchange) -> None:
        exchange.forward()
        raise Abort


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Forward, and let a function change the response in place."""

    edit: Callable[[Response], object]

    def apply(self, exchange: Exchange) -> None:
        response = exchange.forward()
        self.edit(response)
        exchange.relay(response)


@dataclasses.dataclass(frozen=True)
class After:
    """Call a function after the server has acted and before the client hears of it."""

    action: Callable[[], object]

    def apply(self, exchange: Exchange) -> None:
        response = exchange.forward()
        self.action()
        exchange.relay(response)


class OneShot:
    """A rule that faults a single request, and keeps it as `hit`."""

    def __init__(self, n: int, fault: Fault, predicate: Callable[[Request], object] | None) -> None:
        self.hit: Request | None = None
        self._left = n
        self._fault = fault
        self._predicate = predicate
        self._lock = threading.Lock()

    def __call__(self, request: Request) -> Fault | None:
        with self._lock:
            if self.hit or (self._predicate and not self._predicate(request)):
                return None
            self._left -= 1
            if self._left:
                return None
            self.hit = request
            return self._fault


def once(predicate: Callable[[Request], object], fault: Fault) -> OneShot:
    """Fault the first request that matches."""
    return OneShot(1, fault, predicate)


def nth(n: int, fault: Fault, predicate: Callable[[Request], object] | None = None) -> OneShot:
    """Fault the nth request that the rule sees (and that matches), counting from 1."""
    if n < 1:
        raise ValueError(f"Requests are counted from 1, not {n}.")
    return OneShot(n, fault, predicate)


def first_of(*rules: Rule) -> Rule:
    """Ask the rules in turn, until one has a fault."""
    return lambda request: next(filter(None, (rule(request) for rule in rules)), None)


def always(predicate: Callable[[Request], object], fault: Fault) -> Rule:
    """Fault every request that matches."""
    return lambda request: fault if predicate(request) else None


def _damaged(data: bytes | bytearray) -> bytearray:
    copy = bytearray(data)
    if copy:
        copy[len(copy) // 2] ^= 0xFF
    return copy
