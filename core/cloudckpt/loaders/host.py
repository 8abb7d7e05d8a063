"""Parallel ranges, read straight into their final place in host memory."""

from collections.abc import Callable, Sequence

from cloudckpt.formats import zip as zips
from cloudckpt.formats.base import MAX_HEADER
from cloudckpt.loaders.plan import Request, plan
from cloudckpt.transfer import buffers, sizing
from cloudckpt.transfer.checksums import CRC32
from cloudckpt.transfer.source import Source
from cloudckpt.transfer.tasks import parallel

Target = tuple[int, memoryview]
"""An offset in the object, and the memory that the bytes from there on are to fill."""


def fill(source: Source, targets: Sequence[Target], *, crc32: bool = False) -> list[int]:
    """With `crc32`, returns each target's CRC-32, taken while its bytes were still in the cache."""
    total = sum(len(view) for _, view in targets)
    size = sizing.range_size(total, source.place.options)
    requests = plan(((offset, len(view)) for offset, view in targets), size)

    def fetch(request: Request) -> list[int]:
        views = [
            buffers.allocate(s.size)
            if s.index is None
            else targets[s.index][1][s.start :][: s.size]
            for s in request.slices
        ]
        source.fill(request.offset, views)
        return [CRC32.update(view, 0) if crc32 else 0 for view in views]

    totals = [0] * len(targets)
    for request, crcs in zip(requests, parallel(fetch, requests, source.concurrency), strict=True):
        for piece, crc in zip(request.slices, crcs, strict=True):
            if piece.index is not None and crc32:
                before = totals[piece.index]
                totals[piece.index] = CRC32.combine(before, crc, piece.size) if piece.start else crc
    return totals


def read_archive(
    source: Source, members: Sequence[zips.Member], allocate: Callable[[zips.Member], memoryview]
) -> list[memoryview]:
    """Read every member of an uncompressed zip into its own memory, and check every checksum.

    Asking for each local header first would double the requests, so the members are read from
    where the directory suggests, together with the headers that then confirm it.
    """
    views = [allocate(member) for member in members]
    headers = [buffers.allocate(zips.LOCAL_HEADER.size + len(m.raw_name)) for m in members]
    targets = [(member.likely_start, view) for member, view in zip(members, views, strict=True)]
    targets += [(member.header, view) for member, view in zip(members, headers, strict=True)]
    source.forget_reads()
    tail = members[-1].likely_start + members[-1].size
    if source.size - tail <= MAX_HEADER:
        targets.append((tail, buffers.allocate(source.size - tail)))
    crcs = fill(source, targets, crc32=True)

    starts = [member.start(header) for member, header in zip(members, headers, strict=True)]
    moved = [index for index, member in enumerate(members) if starts[index] != member.likely_start]
    again = fill(source, [(starts[index], views[index]) for index in moved], crc32=True)
    for index, crc in zip(moved, again, strict=True):
        crcs[index] = crc
    for member, crc in zip(members, crcs, strict=False):
        member.check(crc)
    source.read_the_rest()
    return views
