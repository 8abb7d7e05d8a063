"""A copy of the training state in memory that is reused from save to save."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Protocol

from cloudckpt.background import memory
from cloudckpt.options import MIB
from cloudckpt.transfer import buffers
from cloudckpt.transfer.tasks import cores, parallel

_ALIGNMENT = 64
_HEADROOM = 300 * MIB
"""What has to stay free beside a snapshot: the transfer's own memory."""
_WORTH_A_THREAD = 8 * MIB
_SAMPLE = 32
_STEP = 32 * MIB


class DeviceBlock(Protocol):
    """Bytes that the host cannot address, such as a GPU's."""

    def __len__(self) -> int: ...

    def read(self, start: int, into: memoryview) -> None: ...


Block = memoryview | DeviceBlock
_Piece = tuple[Block, int, memoryview]


class Snapshot:
    def __init__(self) -> None:
        self._memory = buffers.allocate(0)
        self._views: list[memoryview] = []

    def take(self, blocks: Sequence[Block]) -> list[memoryview] | None:
        """Overwrite the snapshot with these blocks. None if memory is too short for them."""
        self._views = []
        offsets, end = [], 0
        for block in blocks:
            offsets.append(end)
            end += -(-len(block) // _ALIGNMENT) * _ALIGNMENT
        if end > len(self._memory) and not self._grow(end):
            return None
        views = [self._memory[at : at + len(b)] for at, b in zip(offsets, blocks, strict=True)]
        parallel(_copy, _shares(list(zip(blocks, views, strict=True))), cores())
        self._views = views
        return views

    def share(self, blocks: Sequence[Block], allowance: int) -> list[memoryview] | None:
        """Views of the snapshot that equal these blocks, if it holds the same state.

        Two saves of one state differ in a few counters, so blocks of up to `allowance` bytes in
        all may be new. Those are copied, and the snapshot itself is left as it is.
        """
        candidates: dict[object, deque[memoryview]] = defaultdict(deque)
        for view in self._views:
            candidates[_fingerprint(view)].append(view)
        found: list[memoryview | None] = []
        for block in blocks:
            alike = candidates[_fingerprint(block)]
            found.append(alike.popleft() if alike else None)
            allowance -= 0 if found[-1] is not None else len(block)
            if allowance < 0:
                return None
        pairs = [(b, view) for b, view in zip(blocks, found, strict=True) if view is not None]
        differing = {
            id(b) for share in parallel(_differing, _shares(pairs), cores()) for b in share
        }
        if sum(len(block) for block in blocks if id(block) in differing) > allowance:
            return None
        return [
            _clone(block) if view is None or id(block) in differing else view
            for block, view in zip(blocks, found, strict=True)
        ]

    def release(self) -> None:
        self._memory, self._views = buffers.allocate(0), []

    def _grow(self, size: int) -> bool:
        self.release()
        free = memory.available()
        if free is not None and size + min(size, _HEADROOM) > free:
            return False
        try:
            # Untouched pages cost nothing, and let the state grow a little without starting over.
            self._memory = buffers.allocate(size + size // 16)
        except (OSError, MemoryError):
            return False
        return True


def _shares(pairs: list[tuple[Block, memoryview]]) -> list[list[_Piece]]:
    """Split the work evenly by bytes, several shares a core, whatever the sizes of the blocks."""
    total = sum(len(view) for _, view in pairs)
    quota = max(-(-total // (8 * cores())), _WORTH_A_THREAD)
    shares: list[list[_Piece]] = [[]]
    room = quota
    for block, view in pairs:
        start = 0
        while start < len(view):
            if not room:
                shares.append([])
                room = quota
            piece = view[start : start + room]
            shares[-1].append((block, start, piece))
            start, room = start + len(piece), room - len(piece)
    return shares


def _read(block: Block, start: int, into: memoryview) -> memoryview:
    if isinstance(block, memoryview):
        buffers.copy(into, block[start : start + len(into)])
    else:
        block.read(start, into)
    return into


def _view(block: Block, start: int, size: int) -> memoryview:
    if isinstance(block, memoryview):
        return block[start : start + size]
    return _read(block, start, buffers.allocate(size))


def _copy(share: list[_Piece]) -> None:
    for piece in share:
        _read(*piece)


def _clone(block: Block) -> memoryview:
    return _read(block, 0, buffers.allocate(len(block)))


def _differing(share: list[_Piece]) -> list[Block]:
    return [
        block
        for block, start, view in share
        if not all(
            buffers.equal(
                _view(block, start + at, len(view[at : at + _STEP])), view[at : at + _STEP]
            )
            for at in range(0, len(view), _STEP)
        )
    ]


def _fingerprint(block: Block) -> tuple[int, bytes]:
    return len(block), bytes(_view(block, 0, min(len(block), _SAMPLE)))
