"""The little that the core needs of an accelerator. A framework's integration supplies it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


class Event(Protocol):
    def synchronize(self) -> None: ...


class Device(Protocol):
    """Copies are queued on a side stream, and are certain to be done only after a wait.

    A buffer is a flat array of bytes with `__dlpack__`, so another framework can adopt it.
    """

    @property
    def is_cuda(self) -> bool: ...

    def allocate(self, size: int) -> Any: ...

    def address(self, buffer: Any) -> int: ...

    def pin(self, view: memoryview) -> Callable[[], None]:
        """Page-lock host memory, and give the function that unlocks it."""

    def follow_caller(self) -> None:
        """Order the side stream behind what this thread has queued on the device so far."""

    def make_current(self) -> None:
        """Give this thread the device's context."""

    def upload(self, target: "Span", source: memoryview) -> None: ...

    def download(self, target: memoryview, source: "Span") -> None: ...

    def record(self) -> Event:
        """An event for everything that is on the side stream now."""


@dataclass(frozen=True, slots=True)
class Span:
    """Bytes in a device's buffer. It has a length and can be sliced, like a memoryview."""

    device: Device
    buffer: Any
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> "Span":
        start, end, _ = part.indices(self.size)
        return Span(self.device, self.buffer, self.start + start, max(end - start, 0))

    def fetch(self, into: memoryview) -> memoryview:
        self.device.download(into, self)
        self.device.record().synchronize()
        return into


Bytes = memoryview | Span
