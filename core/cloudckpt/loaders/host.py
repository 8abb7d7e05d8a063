"""Parallel ranges, received straight into their final place in host memory."""

import contextlib
import threading
from collections.abc import Sequence

from cloudckpt.loaders.fetching import Fetch
from cloudckpt.transfer import buffers
from cloudckpt.transfer.checksums import CRC32
from cloudckpt.transfer.tasks import current, parallel


class HostLoader:
    """`connections` bounds the requests of all the runs that go on side by side."""

    def __init__(self, largest_range: int | None = None, connections: int | None = None) -> None:
        self.largest_range = largest_range
        self._turn = threading.Semaphore(connections) if connections else contextlib.nullcontext()

    def run(self, fetches: Sequence[Fetch], crc32: bool) -> list[list[int] | None]:
        concurrency = fetches[0].source.concurrency if fetches else 1
        return parallel(lambda fetch: self._receive(fetch, crc32), fetches, concurrency)

    def _receive(self, fetch: Fetch, crc32: bool) -> list[int] | None:
        with self._turn:
            if tasks := current.get():
                tasks.check()  # The load may have failed while this waited.
            return receive(fetch, crc32)


def receive(fetch: Fetch, crc32: bool) -> list[int] | None:
    """The CRCs are taken while the bytes are still in the processor's cache."""
    views = []
    for part in fetch.parts:
        assert isinstance(part, int | memoryview), "a device's memory needs another loader"
        views.append(buffers.allocate(part) if isinstance(part, int) else part)
    fetch.source.fill(fetch.offset, views)
    return [CRC32.update(view, 0) for view in views] if crc32 else None
