"""Ranges that are known in advance: fetched side by side, and handed over in order."""

import collections
import functools
from collections.abc import Callable, Generator, Iterable, Sequence

import numpy as np

from cloudckpt.options import MIB
from cloudckpt.transfer.tasks import Tasks

STEP = 4 * MIB
"""The most that one request asks for."""

Fill = Callable[[int, Sequence[memoryview]], None]


class _Range:
    def __init__(self, size: int) -> None:
        # Not mapped memory: making and freeing that gives up the GIL, which a busy thread keeps.
        self.view = np.empty(size, np.uint8).data
        self.missing = set(range(0, size, STEP))

    def fetch(self, fill: Fill, start: int, at: int) -> None:
        fill(start + at, [self.view[at : at + STEP]])
        self.missing.remove(at)

    def is_ready(self) -> bool:
        return not self.missing


def prefetched(
    fill: Fill, spans: Iterable[tuple[int, int]], concurrency: int
) -> Generator[memoryview, None, None]:
    """The bytes of each (start, size). It runs ahead by one step for each connection."""
    tasks, ahead = Tasks(concurrency), collections.deque[_Range]()
    waiting, held = iter(spans), 0
    try:
        while True:
            while held < concurrency * STEP and len(ahead) < 4 * concurrency:
                if (span := next(waiting, None)) is None:
                    break
                ahead.append(_Range(span[1]))
                held += span[1]
                for at in range(0, span[1], STEP):
                    tasks.submit(functools.partial(ahead[-1].fetch, fill, span[0], at))
            if not ahead:
                return
            tasks.wait_until(ahead[0].is_ready)
            held -= len(ahead[0].view)
            yield ahead.popleft().view
    finally:
        tasks.cancel(wait=False)


def steps(start: int, end: int) -> Iterable[tuple[int, int]]:
    return ((at, min(STEP, end - at)) for at in range(start, end, STEP))
