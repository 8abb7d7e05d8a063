"""What a request is for, in the same words for every store."""

import base64
from collections.abc import Callable

from tests.servers.exchange import Request


def step_of(request: Request) -> str:
    """One of put, begin, begin-stream, part-N, commit, abort, delete, look, read and list.

    "pin" is a look for a pin. "mark" and "unmark" write and delete the marker of a removal.
    A resumable stream's chunks have no numbers, so its parts are named by their offset in MiB.
    """
    query = request.query
    if request.path.endswith("PINNED") and request.method in ("GET", "HEAD"):
        return "pin"
    if ".REMOVING-" in request.path + query.get("name", "") and request.method not in (
        "GET",
        "HEAD",
    ):
        return "unmark" if request.method == "DELETE" else "mark"
    if request.method == "DELETE":
        return "abort" if query.keys() & {"uploadId", "upload_id"} else "delete"
    if request.method in ("GET", "HEAD"):
        if "Range" in request.headers or "x-ms-range" in request.headers:
            return "read"
        return "list" if query.keys() & {"max-keys", "maxResults", "maxresults"} else "look"
    if "uploads" in query:
        return "begin"
    if "partNumber" in query:
        return f"part-{query['partNumber']}"
    if "blockid" in query:
        return f"part-{int.from_bytes(base64.b64decode(query['blockid'])[-4:])}"
    if (span := request.headers.get("Content-Range", "")).endswith("/*"):
        return f"part-at-{int(span.removeprefix('bytes ').partition('-')[0]) >> 20}"
    if query.keys() & {"uploadId", "upload_id"} or query.get("comp") == "blocklist":
        return "commit"
    return "begin-stream" if query.get("uploadType") == "resumable" else "put"


def at(*steps: str) -> Callable[[Request], bool]:
    """A predicate for these steps. "part" stands for every part."""

    def matches(request: Request) -> bool:
        step = step_of(request)
        return step in steps or ("part" in steps and step.startswith("part-"))

    return matches


def about(text: str, *steps: str) -> Callable[[Request], bool]:
    """A predicate for these steps, on objects whose name holds the text."""
    return lambda r: at(*steps)(r) and text in f"{r.path}{r.query}{r.body[:400]!r}"
