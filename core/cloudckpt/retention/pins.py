"""Pins: markers that keep a checkpoint from being removed."""

import contextlib
import os
import time

from cloudckpt.errors import CheckpointError
from cloudckpt.formats import names
from cloudckpt.location import Url
from cloudckpt.options import MIB, Options
from cloudckpt.retention import markers
from cloudckpt.retention.markers import Subject
from cloudckpt.transfer import pending
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.source import open_source

PATIENCE = 10.0
"""Seconds for which a pin waits for a removal to end."""
_POLL_SECONDS = 0.1


def pin(url: Url, note: str = "1", *, options: Options | None = None) -> None:
    """Keep a checkpoint from being removed. Once this has returned, no removal of ours takes it.

    Raises `FileNotFoundError` if the checkpoint is not there, or a removal got there first.

    Example::

        cloudckpt.pin("gs://bucket/run/step=4000.ckpt", note="the paper's figures")
    """
    if not isinstance(note, str):
        raise TypeError(f"A pin's note must be text, got {type(note).__name__}.")
    content, subject = note.encode(errors="backslashreplace"), _subject(url, options)
    if subject.is_root:
        raise ValueError(f"Cannot pin {subject.place}: it is a root. Name a checkpoint in it.")
    _outlast_removals(subject, pinned=False)
    if subject.exists():
        markers.write(subject.pin, content)
        _outlast_removals(subject, pinned=True)
        if subject.exists():
            return
        subject.pin.delete()
        if subject.place.location.is_local and not subject.file:
            with contextlib.suppress(OSError):  # Writing the pin has made the folder again.
                os.rmdir(subject.place.key)
    subject.place.is_folder()  # A missing bucket has an error of its own.
    raise FileNotFoundError(
        f"Cannot pin {subject.place}: it does not exist, or has just been removed. Check the name."
    )


def unpin(url: Url, *, options: Options | None = None) -> None:
    """Let a checkpoint be removed again. There is nothing to do if it is not pinned.

    Example::

        cloudckpt.unpin("gs://bucket/run/step=4000.ckpt")
    """
    subject = _subject(url, options)
    subject.pin.delete()
    if not subject.file and not subject.is_root:  # The pin of a file that someone else removed.
        subject.place.at(subject.place.key + names.PIN_SUFFIX).delete()


def is_pinned(url: Url, *, options: Options | None = None) -> bool:
    """Asks the store each time, so a pin from another machine shows at once.

    Example::

        if not cloudckpt.is_pinned(url): ...
    """
    return _subject(url, options).pin.find() is not None


def note_of(url: Url, options: Options | None = None) -> str | None:
    place = _subject(url, options).pin.tuned(progress=None)
    info = place.find()
    return open_source(place, info).read(0, MIB).decode(errors="replace") if info else None


def _subject(url: Url, options: Options | None) -> Subject:
    place = Place.of(url, options)
    pending.wait(place.location)
    return Subject.at(place)


def _outlast_removals(subject: Subject, *, pinned: bool) -> None:
    deadline = time.monotonic() + min(PATIENCE, subject.place.options.retry_deadline)
    while running := markers.removals_over(subject):
        # The pin's own time comes from the same clock as the markers'.
        own = subject.pin.find() if pinned else None
        now = own.modified if own else time.time()
        if all(now - marker.modified > markers.LEASE for marker in running):
            return
        if time.monotonic() >= deadline:
            # The pin stays: it may be another caller's too, and may yet stop the removal.
            raise CheckpointError(
                f"Cannot pin {subject.place}: it is being removed. If that removal has crashed, "
                "`cloudckpt prune` settles it, and after an hour it no longer counts."
            )
        time.sleep(_POLL_SECONDS)
