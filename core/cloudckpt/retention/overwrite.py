"""Saving over a pinned file, without losing its bytes and without failing the save."""

import contextlib
import logging
from collections.abc import Iterator
from datetime import UTC, datetime

from cloudckpt.errors import CheckpointError
from cloudckpt.formats import names
from cloudckpt.options import MIB
from cloudckpt.retention import markers
from cloudckpt.stores import local
from cloudckpt.stores.base import ObjectInfo
from cloudckpt.transfer.copying import copy_object
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.source import open_source

log = logging.getLogger("cloudckpt")

_blind_buckets: set[str] = set()


@contextlib.contextmanager
def sparing_pins(place: Place, in_parts: bool = True) -> Iterator[None]:
    """Goes around a commit, so that a pin which arrives during the upload still counts.

    A pinned file's bytes and pin are first kept under a new name. The new file is not pinned.
    """
    place = place.tuned(progress=None)
    pin = place.at(place.key + names.PIN_SUFFIX)
    marker = _look(pin)
    old = place.find() if marker else None
    if marker and old:
        _keep(place, old, open_source(pin, marker).read(0, MIB))
    yield
    if old:
        try:
            pin.delete()
        except (CheckpointError, OSError) as error:
            log.warning("%s The new file stays pinned as well.", error)


def sparing_pins_if_large(place: Place, in_parts: bool) -> contextlib.AbstractContextManager[None]:
    """For plain streams, where a small object has to take one request."""
    return sparing_pins(place) if in_parts else contextlib.nullcontext()


def _look(pin: Place) -> ObjectInfo | None:
    try:
        return pin.find()
    except ValueError:  # The store allows no such name, so there is no pin.
        return None
    except PermissionError as error:
        # Credentials that may only write must still be able to save.
        if pin.location.bucket not in _blind_buckets:
            _blind_buckets.add(pin.location.bucket)
            log.warning("%s Until then, a save can overwrite a pinned file.", error)
        return None


def _keep(place: Place, old: ObjectInfo, note: bytes) -> None:
    """The name follows from the version, so a save that is tried again makes no second copy."""
    location, stamp = place.location, datetime.fromtimestamp(old.modified, UTC)
    name = names.kept_name(location.name, stamp, markers.fingerprint(old))
    kept = place.at(location.parent.key + name)
    # Pinned from its first moment.
    markers.write(kept.at(kept.key + names.PIN_SUFFIX), note)
    if kept.find() is None and not (location.is_local and local.hard_link(old.key, kept.key)):
        copy_object(place, old, kept)
    log.warning("%s is pinned, so its bytes and their pin are kept as %s.", place, kept)
