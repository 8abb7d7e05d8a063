"""Holding a file against a published digest."""

import hashlib
import logging
import re

from cloudckpt.location import Url
from cloudckpt.options import Options
from cloudckpt.transfer import pending
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.prefetch import prefetched, steps
from cloudckpt.transfer.source import open_source

log = logging.getLogger("cloudckpt")


def check_md5(url: Url, digest: str | None, *, options: Options | None = None) -> bool:
    """Whether a file has this MD5, in hex of either case. True, unread, if it is None.

    Example::

        assert cloudckpt.sds.check_md5("gs://bucket/empty", "d41d8cd98f00b204e9800998ecf8427e")
    """
    return _has("md5", url, digest, options)


def check_sha256(url: Url, digest: str | None, *, options: Options | None = None) -> bool:
    """Whether a file has this SHA-256, in hex of either case. True, unread, if it is None.

    Example::

        intact = cloudckpt.sds.check_sha256("gs://bucket/train.sds", published_digest)
    """
    return _has("sha256", url, digest, options)


def _has(algorithm: str, url: Url, digest: str | None, options: Options | None) -> bool:
    if digest is None:
        return True
    if not isinstance(digest, str):
        raise TypeError(f"Expected a digest in hex, or None; got {type(digest).__name__}.")
    place, digest = Place.of(url, options), digest.strip().lower()
    pending.wait(place.location)
    source, state = open_source(place), hashlib.new(algorithm, usedforsecurity=False)
    if not re.fullmatch(f"[0-9a-f]{{{(digits := 2 * state.digest_size)}}}", digest):
        log.warning("No file has the %s %r: one has %d hex digits.", algorithm, digest, digits)
        return False
    for view in prefetched(source.fill, steps(0, source.size), source.concurrency):
        state.update(view)
    return state.hexdigest() == digest
