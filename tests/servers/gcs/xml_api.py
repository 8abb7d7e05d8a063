"""The XML API: whole objects and multipart uploads."""

import dataclasses
import hashlib
import time
import uuid
from typing import Any
from xml.etree import ElementTree

from tests.servers.gcs.content import Content, declared_hashes, pieces
from tests.servers.gcs.download import download, version_headers
from tests.servers.gcs.messages import Refusal, Reply, Request, invalid, unsupported, xml_reply
from tests.servers.gcs.state import (
    CONTENT_HEADERS,
    Bucket,
    Conditions,
    Service,
    check_name,
    make_attributes,
    timestamp,
)

_MAX_PARTS = 10_000
_MIN_PART_SIZE = 5 << 20
_META = "x-goog-meta-"
_KMS_HEADER = "x-goog-encryption-kms-key-name"


@dataclasses.dataclass
class _Upload:
    name: str
    attributes: dict[str, Any]
    started: float = dataclasses.field(default_factory=time.time)
    parts: dict[int, Content] = dataclasses.field(default_factory=dict)


def bucket_request(service: Service, request: Request, bucket: str) -> Reply:
    home = service.bucket(bucket)
    if "uploads" not in request.query:
        raise unsupported(request)
    return _list_uploads(home, request.query.get("prefix", ""))


def object_request(service: Service, request: Request, bucket: str, name: str) -> Reply:
    home = service.bucket(bucket)
    if "x-goog-copy-source" in request.headers:
        raise unsupported(request)
    if request.query.keys() & {"uploads", "uploadId", "partNumber"}:
        return _multipart_request(service, request, home, name)
    generation, conditions = request.number("generation"), Conditions.of_headers(request)
    match request.method:
        case "GET" | "HEAD":
            return _get(request, home, name, generation, conditions)
        case "PUT":
            return _put(service, request, home, name, conditions)
        case "DELETE":
            home.delete(name, generation, conditions)
            return Reply(204)
    raise unsupported(request)


def _get(
    request: Request, bucket: Bucket, name: str, generation: int | None, conditions: Conditions
) -> Reply:
    stored = bucket.get(name, generation, conditions)
    reply = download(request, stored)
    reply.headers |= {_META + key: value for key, value in stored.attributes["metadata"].items()}
    if "kmsKeyName" in stored.attributes:
        reply.headers[_KMS_HEADER] = stored.attributes["kmsKeyName"]
    return reply


def _put(
    service: Service, request: Request, bucket: Bucket, name: str, conditions: Conditions
) -> Reply:
    attributes = _attributes(request)
    content = service.spool.write(pieces(request.body), hashlib.md5(usedforsecurity=False))
    content.verify(declared_hashes(request.headers))
    return Reply(200, version_headers(bucket.commit(name, content, attributes, conditions)))


def _attributes(request: Request) -> dict[str, Any]:
    headers = request.headers
    resource: dict[str, Any] = {key: headers.get(name) for key, name in CONTENT_HEADERS.items()}
    resource["storageClass"] = headers.get("x-goog-storage-class")
    resource["metadata"] = {
        name.lower().removeprefix(_META): value
        for name, value in headers.items()
        if name.lower().startswith(_META)
    }
    return make_attributes(resource, headers.get(_KMS_HEADER))


def _multipart_request(service: Service, request: Request, bucket: Bucket, name: str) -> Reply:
    if any(header.lower().startswith(("x-goog-if-", "if-")) for header in request.headers):
        raise Refusal(400, "NotImplemented", "Multipart uploads do not support preconditions.")
    match request.method:
        case "POST" if "uploads" in request.query:
            return _initiate(request, bucket, name)
        case "PUT":
            return _upload_part(service, request, bucket, name)
        case "POST":
            return _complete(request, bucket, name)
        case "DELETE":
            with bucket.lock:
                _upload(request, bucket, name)
                del bucket.multipart_uploads[request.query["uploadId"]]
            return Reply(204)
    raise unsupported(request)


def _initiate(request: Request, bucket: Bucket, name: str) -> Reply:
    check_name(name)
    if sum(map(len, pieces(request.body))):
        raise invalid("The request that starts a multipart upload takes no body.")
    upload_id = uuid.uuid4().hex
    with bucket.lock:
        bucket.multipart_uploads[upload_id] = _Upload(name, _attributes(request))
    fields = [("Bucket", bucket.name), ("Key", name), ("UploadId", upload_id)]
    return xml_reply("InitiateMultipartUploadResult", fields)


def _upload_part(service: Service, request: Request, bucket: Bucket, name: str) -> Reply:
    number = request.number("partNumber") or 0
    if not 1 <= number <= _MAX_PARTS:
        raise invalid(f"The part number must be from 1 to {_MAX_PARTS}.")
    declared = declared_hashes(request.headers)
    md5 = hashlib.md5(usedforsecurity=False) if "md5" in declared else None
    part = service.spool.write(pieces(request.body), md5)
    part.verify(declared)
    with bucket.lock:
        _upload(request, bucket, name).parts[number] = part
    return Reply(200, {"ETag": f'"{_etag(part)}"', "x-goog-hash": part.hash_header})


def _complete(request: Request, bucket: Bucket, name: str) -> Reply:
    body = request.body.read_all()
    with bucket.lock:
        upload = _upload(request, bucket, name)
        content = Content.join(_chosen_parts(upload, _parse_part_list(body)))
        stored = bucket.commit(name, content, upload.attributes, Conditions())
        del bucket.multipart_uploads[request.query["uploadId"]]
    headers = version_headers(stored)
    fields = [
        ("Location", request.origin + request.path),
        ("Bucket", bucket.name),
        ("Key", name),
        ("ETag", headers["ETag"]),
    ]
    return xml_reply("CompleteMultipartUploadResult", fields, headers)


def _parse_part_list(body: bytes) -> list[tuple[int, str]]:
    malformed = Refusal(400, "MalformedXML", "The list of parts is empty or not well-formed.")
    try:
        root = ElementTree.fromstring(body)
        listed = [
            (int(part.findtext("{*}PartNumber", "")), part.findtext("{*}ETag", "").strip('"'))
            for part in root.iterfind("{*}Part")
        ]
    except (ElementTree.ParseError, ValueError):
        raise malformed from None
    if not listed or root.tag.rpartition("}")[2] != "CompleteMultipartUpload":
        raise malformed
    return listed


def _chosen_parts(upload: _Upload, listed: list[tuple[int, str]]) -> list[Content]:
    numbers = [number for number, _ in listed]
    if numbers != sorted(set(numbers)):
        raise Refusal(400, "InvalidPartOrder", "The parts are not in ascending order.")
    for number, etag in listed:
        if number not in upload.parts or etag != _etag(upload.parts[number]):
            raise Refusal(400, "InvalidPart", f"There is no part {number} with that ETag.")
    parts = [upload.parts[number] for number in numbers]
    if any(part.size < _MIN_PART_SIZE for part in parts[:-1]):
        raise Refusal(400, "EntityTooSmall", "Every part but the last needs at least 5 MiB.")
    return parts


def _list_uploads(bucket: Bucket, prefix: str) -> Reply:
    with bucket.lock:
        uploads = sorted(bucket.multipart_uploads.items(), key=lambda entry: entry[1].name)
    fields: list[tuple[str, Any]] = [("Bucket", bucket.name), ("IsTruncated", "false")]
    fields += [
        ("Upload", [("Key", u.name), ("UploadId", id_), ("Initiated", timestamp(u.started))])
        for id_, u in uploads
        if u.name.startswith(prefix)
    ]
    return xml_reply("ListMultipartUploadsResult", fields)


def _upload(request: Request, bucket: Bucket, name: str) -> _Upload:
    upload = bucket.multipart_uploads.get(request.query.get("uploadId", ""))
    if upload is None or upload.name != name:
        raise Refusal(404, "NoSuchUpload", "The requested upload was not found.")
    return upload


def _etag(part: Content) -> str:
    # Like the real MD5, it follows from the bytes alone, so a late duplicate changes nothing.
    return f"{part.crc:08x}{part.size:024x}"
