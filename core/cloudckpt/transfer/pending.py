"""This process's unfinished saves and removals, so that it reads its own writes."""

import threading
from contextvars import ContextVar
from dataclasses import dataclass, field

from cloudckpt.location import Location
from cloudckpt.process import PerProcess


@dataclass(eq=False)
class Change:
    location: Location
    creates: bool
    ended: threading.Event = field(default_factory=threading.Event)

    def end(self) -> None:
        _changes.get().pop(self, None)
        self.ended.set()


# No lock: a signal handler may save, and each operation on the dict is atomic.
_changes: PerProcess[dict[Change, None]] = PerProcess(dict)
making: ContextVar[Change | None] = ContextVar("cloudckpt_change", default=None)


def add(change: Change) -> None:
    _changes.get()[change] = None


def changes(location: Location | None = None) -> list[Change]:
    """The changes to an object or inside a folder, oldest first.

    The thread that is making a change sees only the earlier ones.
    """
    found = list(_changes.get())
    own = making.get()
    if own is not None and own in found:
        found = found[: found.index(own)]
    return [change for change in found if location is None or location.holds(change.location)]


def wait(location: Location | None = None) -> None:
    for change in changes(location):
        change.ended.wait()


def outlook(location: Location) -> bool | None:
    """Whether the object will exist once its changes are made. None if it has none."""
    own = [change for change in changes(location) if change.location == location]
    return own[-1].creates if own else None
