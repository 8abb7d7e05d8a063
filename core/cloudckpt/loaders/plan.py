"""Turning wanted byte ranges into few, evenly sized requests."""

from collections.abc import Iterable
from dataclasses import dataclass, field

MERGE_GAP = 64 << 10
"""Reading this much that nobody wants is cheaper than another request."""
BLOCK = 4096
"""Direct reads from a disk want multiples of this, so that is where requests are cut."""


@dataclass(frozen=True, slots=True)
class Slice:
    """Bytes `start` to `start + size` of the wanted range number `index`, or of a gap if None."""

    index: int | None
    start: int
    size: int


@dataclass
class Request:
    offset: int
    size: int = 0
    slices: list[Slice] = field(default_factory=list)


def plan(ranges: Iterable[tuple[int, int]], request_size: int) -> list[Request]:
    """`ranges` are offsets and sizes. They may come in any order, and may overlap."""
    requests: list[Request] = []
    room = request_size
    for index, (offset, size) in sorted(enumerate(ranges), key=lambda item: item[1]):
        done = 0
        while done < size:
            last = requests[-1] if requests else None
            gap = offset + done - (last.offset + last.size) if last else -1
            if last is None or not 0 <= gap <= MERGE_GAP or last.size + gap >= room:
                last = Request(offset + done)
                room = request_size - (last.offset % BLOCK if request_size % BLOCK == 0 else 0)
                requests.append(last)
            elif gap:
                last.slices.append(Slice(None, 0, gap))
                last.size += gap
            count = min(size - done, room - last.size)
            last.slices.append(Slice(index, done, count))
            last.size += count
            done += count
    return requests
