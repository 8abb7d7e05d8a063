"""Buckets and their objects, and the rules that both APIs share."""

import dataclasses
import datetime
import re
import threading
import time
from pathlib import Path
from typing import Any

from tests.servers.gcs.content import Content, Spool
from tests.servers.gcs.messages import Refusal, Request, invalid

# Editable attributes: the JSON API's name, and the XML API's header.
CONTENT_HEADERS = {
    "contentType": "Content-Type",
    "contentEncoding": "Content-Encoding",
    "contentDisposition": "Content-Disposition",
    "contentLanguage": "Content-Language",
    "cacheControl": "Cache-Control",
    "customTime": "x-goog-custom-time",
}
EDITABLE = (*CONTENT_HEADERS, "metadata")

_STORAGE_CLASSES = {"STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE", "MULTI_REGIONAL", "REGIONAL"}
_KMS_KEY = r"projects/[^/]+/locations/[^/]+/keyRings/[^/]+/cryptoKeys/[^/]+"
_MAX_NAME_BYTES = 1024
_MAX_METADATA_BYTES = 8192


@dataclasses.dataclass(frozen=True)
class Object:
    bucket: str
    name: str
    content: Content
    attributes: dict[str, Any]
    generation: int
    updated: float
    metageneration: int = 1

    @property
    def etag(self) -> str:
        md5 = self.content.md5
        return md5.hex() if md5 else f"{self.generation:x}-{self.metageneration}"


@dataclasses.dataclass(frozen=True)
class Conditions:
    generation: int | None = None
    metageneration: int | None = None

    @classmethod
    def of_query(cls, request: Request, prefix: str = "if") -> "Conditions":
        return cls(
            request.number(f"{prefix}GenerationMatch"),
            request.number(f"{prefix}MetagenerationMatch"),
        )

    @classmethod
    def of_headers(cls, request: Request) -> "Conditions":
        return cls(
            request.number("x-goog-if-generation-match"),
            request.number("x-goog-if-metageneration-match"),
        )

    def check(self, current: Object | None) -> None:
        """Generation 0 stands for "no such object"."""
        generation, metageneration = (
            (current.generation, current.metageneration) if current else (0, 0)
        )
        if self.generation not in (None, generation) or (
            self.metageneration not in (None, metageneration)
        ):
            message = "At least one of the pre-conditions you specified did not hold."
            raise Refusal(412, "PreconditionFailed", message)


class Bucket:
    def __init__(self, name: str) -> None:
        self.name = name
        self.created = time.time()
        self.lock = threading.RLock()
        self.multipart_uploads: dict[str, Any] = {}
        self.resumable_uploads: dict[str, Any] = {}
        self._objects: dict[str, Object] = {}
        self._last_generation = 0

    def find(self, name: str) -> Object | None:
        return self._objects.get(name)

    def get(self, name: str, generation: int | None, conditions: Conditions) -> Object:
        found = self.find(name)
        if found is None or generation not in (None, found.generation):
            raise Refusal(404, "NoSuchKey", f"No such object: {self.name}/{name}")
        conditions.check(found)
        return found

    def objects(self, prefix: str) -> list[Object]:
        with self.lock:
            return [self._objects[n] for n in sorted(self._objects) if n.startswith(prefix)]

    def commit(
        self, name: str, content: Content, attributes: dict[str, Any], conditions: Conditions
    ) -> Object:
        check_name(name)
        with self.lock:
            conditions.check(self.find(name))
            self._last_generation = max(self._last_generation + 1, time.time_ns() // 1000)
            new = Object(self.name, name, content, attributes, self._last_generation, time.time())
            self._objects[name] = new
            return new

    def edit(self, old: Object, attributes: dict[str, Any]) -> Object:
        """Replace the attributes of an object that was looked up under the lock."""
        new = dataclasses.replace(
            old, attributes=attributes, metageneration=old.metageneration + 1, updated=time.time()
        )
        self._objects[old.name] = new
        return new

    def delete(self, name: str, generation: int | None, conditions: Conditions) -> None:
        with self.lock:
            self.get(name, generation, conditions)
            del self._objects[name]


class Service:
    def __init__(self, folder: Path) -> None:
        self.spool = Spool(folder)
        self._buckets: dict[str, Bucket] = {}

    def bucket(self, name: str) -> Bucket:
        if name not in self._buckets:
            raise Refusal(404, "NoSuchBucket", "The specified bucket does not exist.")
        return self._buckets[name]

    def create_bucket(self, name: str) -> Bucket:
        if not re.fullmatch(r"(?!goog)[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]", name):
            raise Refusal(400, "InvalidBucketName", f"Invalid bucket name: '{name}'")
        bucket = Bucket(name)
        if self._buckets.setdefault(name, bucket) is not bucket:
            raise Refusal(409, "BucketAlreadyOwnedByYou", f"You already own the bucket {name}.")
        return bucket


def check_name(name: str) -> None:
    if not name:
        raise Refusal(400, "MissingArgument", "Required parameter: name")
    if (
        name in (".", "..")
        or name.startswith(".well-known/acme-challenge/")
        or re.search("[\r\n\ud800-\udfff]", name)  # Surrogates stand for invalid UTF-8.
        or len(name.encode()) > _MAX_NAME_BYTES
    ):
        raise Refusal(400, "InvalidObjectName", "The specified object name is not valid.")


def make_attributes(resource: dict[str, Any], kms_key: str | None = None) -> dict[str, Any]:
    """What a new object keeps of a JSON object resource."""
    attributes = {"contentType": "application/octet-stream", "storageClass": "STANDARD"}
    attributes |= {key: resource[key] for key in (*EDITABLE, "storageClass") if resource.get(key)}
    if attributes["storageClass"] not in _STORAGE_CLASSES:
        raise Refusal(400, "InvalidStorageClass", "The specified storage class is not valid.")
    if kms_key := kms_key or resource.get("kmsKeyName"):
        if not re.fullmatch(_KMS_KEY, kms_key):
            raise invalid(f"Malformed Cloud KMS crypto key: {kms_key}")
        attributes["kmsKeyName"] = f"{kms_key}/cryptoKeyVersions/1"
    return attributes | _custom_metadata(resource.get("metadata") or {})


def _custom_metadata(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise invalid("Custom metadata must be a map.")
    kept = {key: str(value) for key, value in given.items() if value is not None}
    text = "".join(key + value for key, value in kept.items())
    if len(text.encode(errors="replace")) > _MAX_METADATA_BYTES:
        raise invalid("Custom metadata is limited to 8 KiB.")
    return {"metadata": kept}


def timestamp(seconds: float) -> str:
    moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
