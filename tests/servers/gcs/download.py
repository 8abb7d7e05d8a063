"""Replies that carry an object's data, for both APIs."""

import email.utils
import gzip
import re
import zlib

from tests.servers.gcs.messages import Refusal, Reply, Request, invalid
from tests.servers.gcs.state import CONTENT_HEADERS, Object


def version_headers(stored: Object) -> dict[str, str]:
    return {
        "ETag": f'"{stored.etag}"',
        "x-goog-generation": str(stored.generation),
        "x-goog-metageneration": str(stored.metageneration),
        "x-goog-hash": stored.content.hash_header,
        "x-goog-stored-content-length": str(stored.content.size),
        "x-goog-stored-content-encoding": stored.attributes.get("contentEncoding", "identity"),
    }


def download(request: Request, stored: Object) -> Reply:
    attributes, content = stored.attributes, stored.content
    headers = version_headers(stored)
    headers |= {name: attributes[key] for key, name in CONTENT_HEADERS.items() if key in attributes}
    headers["Last-Modified"] = email.utils.formatdate(stored.updated, usegmt=True)
    headers["x-goog-storage-class"] = attributes["storageClass"]
    if _is_transcoded(request, stored):
        return _decompressed(stored, headers)

    span = _span(request.headers.get("Range", ""), content.size)
    start, stop = span or (0, content.size)
    headers |= {"Accept-Ranges": "bytes", "Content-Length": str(stop - start)}
    if span:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{content.size}"
    return Reply(206 if span else 200, headers, send=lambda to: content.send(to, start, stop))


def _is_transcoded(request: Request, stored: Object) -> bool:
    return (
        stored.attributes.get("contentEncoding") == "gzip"
        and "no-transform" not in stored.attributes.get("cacheControl", "")
        and not request.headers.lists("Accept-Encoding", "gzip")
    )


def _decompressed(stored: Object, headers: dict[str, str]) -> Reply:
    """The whole object, whatever the range, under the stored bytes' size and checksums."""
    del headers["Content-Encoding"]
    headers["x-guploader-response-body-transformations"] = "gunzipped"
    try:
        return Reply(200, headers, gzip.decompress(stored.content.read()))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise invalid("The object is marked as gzip but is not.") from None


def _span(header: str, size: int) -> tuple[int, int] | None:
    """The half-open range asked for. As in HTTP generally, a malformed one is ignored."""
    if match := re.fullmatch(r"bytes=-([0-9]+)", header):
        if not size:
            return None
        start, stop = max(size - int(match[1]), 0), size
    elif match := re.fullmatch(r"bytes=([0-9]+)-([0-9]*)", header):
        start, stop = int(match[1]), int(match[2]) + 1 if match[2] else size
        if match[2] and stop <= start:
            return None
    else:
        return None
    if start >= size:
        headers = {"Content-Range": f"bytes */{size}"}
        raise Refusal(416, "InvalidRange", "Request range not satisfiable", headers)
    return start, min(stop, size)
