"""CRCs of pieces, joined into the CRC of the whole.

awscrt and zlib-ng do the work, without the GIL. A bare checkout runs without them, more slowly.
"""

import bisect
import functools
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Crc:
    update: Callable[[memoryview, int], int]
    combine: Callable[[int, int, int], int]
    """Takes the CRCs of two neighbouring pieces and the size of the second."""

    def of(self, views: Iterable[memoryview]) -> int:
        value = 0
        for view in views:
            value = self.update(view, value)
        return value

    def joined(self, pieces: Iterable[tuple[int, int]]) -> int:
        """The CRC of the whole, from each piece's CRC and size."""
        value = 0
        for crc, size in pieces:
            value = self.combine(value, crc, size)
        return value


class _PlainCrc:
    """A reflected CRC in Python. The highest bit of a polynomial stands for x to the power of 0."""

    def __init__(self, bits: int, polynomial: int) -> None:
        self._one, self._mask, self._polynomial = 1 << bits - 1, (1 << bits) - 1, polynomial
        self._table = [self._times(self._one >> 8, byte) for byte in range(256)]
        self._shift = functools.lru_cache(1024)(self._shift_by)

    def update(self, view: memoryview, value: int) -> int:
        value ^= self._mask
        for byte in view:
            value = self._table[(value ^ byte) & 0xFF] ^ value >> 8
        return value ^ self._mask

    def combine(self, first: int, second: int, size: int) -> int:
        return self._times(first, self._shift(size)) ^ second

    def _shift_by(self, size: int) -> int:
        """x to the power of the bits in `size` bytes."""
        result, square = self._one, self._one >> 8
        while size:
            if size & 1:
                result = self._times(result, square)
            square, size = self._times(square, square), size >> 1
        return result

    def _times(self, first: int, second: int) -> int:
        product = 0
        while first:
            if first & self._one:
                product ^= second
            first = first << 1 & self._mask
            second = second >> 1 ^ (self._polynomial if second & 1 else 0)
        return product


def _crc32_update() -> Callable[[memoryview, int], int]:
    try:
        from zlib_ng import zlib_ng
    except ImportError:
        return zlib.crc32
    return zlib_ng.crc32


def _algorithms() -> dict[str, Crc]:
    try:
        from awscrt import checksums
    except ImportError:
        crc32c, crc64 = _PlainCrc(32, 0x82F63B78), _PlainCrc(64, 0x9A6C9329AC4BC9B5)
        return {
            "crc32": Crc(_crc32_update(), _PlainCrc(32, 0xEDB88320).combine),
            "crc32c": Crc(crc32c.update, crc32c.combine),
            "crc64nvme": Crc(crc64.update, crc64.combine),
        }
    return {
        "crc32": Crc(_crc32_update(), checksums.combine_crc32),
        "crc32c": Crc(checksums.crc32c, checksums.combine_crc32c),
        "crc64nvme": Crc(checksums.crc64nvme, checksums.combine_crc64nvme),
    }


ALGORITHMS = _algorithms()
CRC32, CRC32C = ALGORITHMS["crc32"], ALGORITHMS["crc32c"]

CELL = 64 << 10
_MAX_ISLANDS = 65_536


class Coverage:
    """Works out an object's CRC from reads that come in any order, and may overlap."""

    def __init__(self, crc: Crc, size: int) -> None:
        self._crc = crc
        self._size = size
        self._lock = threading.Lock()
        self._islands: list[tuple[int, int, int]] = []  # Start, end and CRC, in order.

    @property
    def total(self) -> int | None:
        """The CRC, once every byte has been seen."""
        with self._lock:
            if self._islands and self._islands[0][:2] == (0, self._size):
                return self._islands[0][2]
        return None

    def gaps(self) -> list[tuple[int, int]]:
        with self._lock:
            return list(self._gaps(0, self._size))

    def add(self, start: int, views: Sequence[memoryview]) -> None:
        end = start + sum(map(len, views))
        whole = self._crc.of(views)
        with self._lock:
            for low, high in list(self._gaps(start, end)):
                untouched = (low, high) == (start, end)
                crc = whole if untouched else self._crc.of(cut(views, low - start, high - start))
                self._insert(low, high, crc)

    def _gaps(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        index = bisect.bisect(self._islands, start, key=lambda island: island[1])
        while start < end and index < len(self._islands) and self._islands[index][0] < end:
            if start < self._islands[index][0]:
                yield start, self._islands[index][0]
            start = self._islands[index][1]
            index += 1
        if start < end:
            yield start, end

    def _insert(self, start: int, end: int, crc: int) -> None:
        first = last = bisect.bisect(self._islands, (start,))
        if first and self._islands[first - 1][1] == start:
            first -= 1
            crc = self._crc.combine(self._islands[first][2], crc, end - start)
            start = self._islands[first][0]
        if last < len(self._islands) and self._islands[last][0] == end:
            _, beyond, following = self._islands[last]
            crc, end = self._crc.combine(crc, following, beyond - end), beyond
            last += 1
        # Endless random reads must not use endless memory.
        if first < last or len(self._islands) < _MAX_ISLANDS:
            self._islands[first:last] = [(start, end, crc)]


class Repeats:
    """The object's CRC vouches for the first read of each byte. This ties later reads to that."""

    def __init__(self, size: int) -> None:
        self._seen = np.zeros(size // CELL + 1, np.uint32)

    def agree(self, start: int, view: memoryview) -> bool:
        """The range has to consist of whole cells, or end where the object does."""
        crcs = [CRC32C.update(view[at : at + CELL], 0) or 1 for at in range(0, len(view), CELL)]
        seen = self._seen[start // CELL :][: len(crcs)]
        np.copyto(seen, np.array(crcs, np.uint32), where=seen == 0)
        return bool((seen == crcs).all())


def cut(views: Iterable[memoryview], start: int, end: int) -> Iterator[memoryview]:
    """Slice a run of views as if it were one."""
    for view in views:
        if end <= 0:
            return
        if start < len(view):
            yield view[max(start, 0) : end]
        start, end = start - len(view), end - len(view)
