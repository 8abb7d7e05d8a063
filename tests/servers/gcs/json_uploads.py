"""The JSON API's uploads: media, multipart/related and resumable."""

import dataclasses
import hashlib
import re
import threading
import uuid
from typing import Any

from tests.servers.gcs.content import Content, Spool, declared_hashes, pieces
from tests.servers.gcs.json_api import describe, resource_hashes
from tests.servers.gcs.messages import Refusal, Reply, Request, invalid, json_reply, parse_json
from tests.servers.gcs.state import Bucket, Conditions, Service, check_name, make_attributes

_QUANTUM = 256 << 10
_CANCELLED = Refusal(499, "Cancelled", "The upload was cancelled.").as_json()
_FAILED = Refusal(410, "Gone", "The upload failed and cannot be resumed.").as_json()


@dataclasses.dataclass(frozen=True)
class _Target:
    """The object that an upload is to become."""

    bucket: Bucket
    name: str
    attributes: dict[str, Any]
    hashes: dict[str, str]
    conditions: Conditions

    @classmethod
    def of(
        cls, bucket: Bucket, request: Request, resource: dict[str, Any], content_type: str | None
    ) -> "_Target":
        name = request.query.get("name") or resource.get("name", "")
        check_name(name)
        implied = {
            "contentType": content_type,
            "contentEncoding": request.query.get("contentEncoding"),
        }
        attributes = make_attributes(implied | resource, request.query.get("kmsKeyName"))
        conditions = Conditions.of_query(request)
        conditions.check(bucket.find(name))
        return cls(bucket, name, attributes, resource_hashes(resource), conditions)

    def commit(self, request: Request, content: Content) -> Reply:
        content.verify(self.hashes)
        content.verify(declared_hashes(request.headers))
        stored = self.bucket.commit(self.name, content, self.attributes, self.conditions)
        return json_reply(describe(request, stored))


class _Session:
    """A resumable upload. Once it has ended, every request gets the same outcome."""

    def __init__(self, spool: Spool, target: _Target, total: int | None) -> None:
        self._spool = spool
        self._target = target
        self._total = total
        self._content = Content()
        self._md5 = hashlib.md5(usedforsecurity=False)
        self._outcome: Reply | None = None
        self._lock = threading.Lock()

    def cancel(self) -> Reply:
        with self._lock:
            return self._outcome or self._end(_CANCELLED)

    def receive(self, request: Request) -> Reply:
        first, length, total = _content_range(request)
        with self._lock:
            if self._outcome:
                return self._outcome
            before, md5 = self._content, self._md5.copy()
        total = self._agreed_total(total, max(before.size, first + length))
        # The body is read outside the lock: a stalled chunk must not block its own re-send.
        chunk = self._read_chunk(request, first, length, total, before.size, md5)
        with self._lock:
            if self._outcome:
                return self._outcome
            if chunk and self._content is before:
                self._content, self._md5 = Content.join([before, chunk]), md5
            self._total = total
            return self._finish(request) if self._content.size == total else self._progress()

    def _agreed_total(self, total: int | None, at_least: int) -> int | None:
        if total is None:
            total = self._total
        if total is not None and (total < at_least or self._total not in (None, total)):
            raise invalid("The total size contradicts the bytes sent or an earlier request.")
        return total

    def _read_chunk(
        self, request: Request, first: int, length: int, total: int | None, stored: int, md5: Any
    ) -> Content | None:
        """The part of a chunk that is new and may be kept."""
        if not length:
            return None
        if first > stored:
            raise invalid(f"The chunk starts at byte {first}, but only {stored} were received.")
        stop = first + length
        if stop != total:
            if length < _QUANTUM:
                raise invalid(f"Every chunk but the last needs at least {_QUANTUM} bytes.")
            # The real service also drops an odd tail, and says so only in the Range header.
            stop -= stop % _QUANTUM
        seen = sum(map(len, pieces(request.body, stored - first)))
        chunk = self._spool.write(pieces(request.body, max(stop - stored, 0)), md5)
        if seen + chunk.size + request.body.discard() != length:
            raise invalid("The size of the body does not match Content-Range.")
        return chunk if chunk.size else None

    def _progress(self) -> Reply:
        size = self._content.size
        return Reply(308, {"Range": f"bytes=0-{size - 1}"} if size else {})

    def _finish(self, request: Request) -> Reply:
        content = dataclasses.replace(self._content, md5=self._md5.digest())
        self._end(_FAILED)  # Stands if the commit is refused.
        return self._end(self._target.commit(request, content))

    def _end(self, outcome: Reply) -> Reply:
        self._outcome, self._content = outcome, Content()
        return outcome


def upload(service: Service, request: Request, bucket: str) -> Reply:
    home = service.bucket(bucket)
    if "upload_id" in request.query:
        return _continue_session(home, request)
    match request.method, request.query.get("uploadType"):
        case "POST", "media":
            target = _Target.of(home, request, {}, request.headers.get("Content-Type"))
            data: Any = pieces(request.body)
        case "POST", "multipart":
            resource, content_type, media = _split_related(request)
            target, data = _Target.of(home, request, resource, content_type), [media]
        case "POST", "resumable":
            return _start_session(service.spool, home, request)
        case _:
            raise invalid("An upload is a POST with uploadType media, multipart or resumable.")
    return target.commit(request, service.spool.write(data, hashlib.md5(usedforsecurity=False)))


def _start_session(spool: Spool, bucket: Bucket, request: Request) -> Reply:
    content_type = request.headers.get("X-Upload-Content-Type")
    target = _Target.of(bucket, request, request.json(), content_type)
    total = request.headers.get("X-Upload-Content-Length", "")
    upload_id = uuid.uuid4().hex
    bucket.resumable_uploads[upload_id] = _Session(spool, target, int(total) if total else None)
    location = f"{request.origin}{request.path}?uploadType=resumable&upload_id={upload_id}"
    return Reply(200, {"Location": location, "X-GUploader-UploadID": upload_id})


def _continue_session(bucket: Bucket, request: Request) -> Reply:
    session = bucket.resumable_uploads.get(request.query["upload_id"])
    if session is None:
        raise Refusal(404, "NoSuchUpload", "No such upload.")
    return session.cancel() if request.method == "DELETE" else session.receive(request)


def _content_range(request: Request) -> tuple[int, int, int | None]:
    """A chunk's first byte and length, and the object's size if the client knows it."""
    header, sent = request.headers.get("Content-Range"), request.body.length
    if header is None and request.body.is_framed and sent is not None:
        return 0, sent, sent
    match = re.fullmatch(r"bytes (?:\*|([0-9]+)-([0-9]+))/(?:\*|([0-9]+))", header or "")
    if not match or (match[1] and int(match[2]) < int(match[1])):
        raise invalid("Failed to parse Content-Range header.")
    first, length = (int(match[1]), int(match[2]) - int(match[1]) + 1) if match[1] else (0, 0)
    if sent not in (None, length):
        raise invalid("The size of the body does not match Content-Range.")
    return first, length, int(match[3]) if match[3] else None


def _split_related(request: Request) -> tuple[dict[str, Any], str | None, memoryview]:
    """The resource, media type and media of a multipart/related body."""
    header = request.headers.get("Content-Type", "")
    if not (found := re.match(r'multipart/related;.*boundary="?([^";]+)', header)):
        raise invalid("A multipart upload needs the type multipart/related and a boundary.")
    body, boundary = request.body.read_all(), b"--" + found[1].encode()
    # gcsfs ends its lines with a bare LF, which the real service accepts.
    opening = re.compile(re.escape(boundary) + rb"(?P<eol>\r?\n)(?P<head>(?:[^\r\n]+\r?\n)*)\r?\n")
    first = opening.search(body)
    second = first and opening.search(body, first.end())
    if not second or (end := body.rfind(second["eol"] + boundary + b"--", second.end())) < 0:
        raise invalid("A multipart upload needs exactly two parts and a closing boundary.")
    media_type = re.search(rb"(?im)^content-type: *([^\r\n]+)", second["head"])
    return (
        parse_json(body[first.end() : second.start()]),
        media_type[1].decode() if media_type else None,
        memoryview(body)[second.end() : end],
    )
