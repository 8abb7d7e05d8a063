"""The JSON API, apart from uploads."""

import base64
import dataclasses
from typing import Any
from urllib.parse import quote

from tests.servers.gcs.content import Content
from tests.servers.gcs.download import download
from tests.servers.gcs.messages import Refusal, Reply, Request, invalid, json_reply
from tests.servers.gcs.state import (
    EDITABLE,
    Bucket,
    Conditions,
    Object,
    Service,
    make_attributes,
    timestamp,
)

_MAX_PAGE = 1000
_MAX_COMPOSE_SOURCES = 32
_MIB = 1 << 20

# The real service needs several calls only across locations or classes. Here every object
# above the smallest step does, so that a client which forgets the token is caught.
_SMALLEST_REWRITE_STEP = 8 * _MIB
_MAX_REWRITE_STEPS = 3


def describe(request: Request, stored: Object) -> dict[str, Any]:
    path = f"/storage/v1/b/{stored.bucket}/o/{quote(stored.name, safe='')}"
    hashes = stored.content.hashes
    resource = {
        "kind": "storage#object",
        "id": f"{stored.bucket}/{stored.name}/{stored.generation}",
        "selfLink": request.origin + path,
        "mediaLink": f"{request.origin}/download{path}?generation={stored.generation}&alt=media",
        "bucket": stored.bucket,
        "name": stored.name,
        "generation": str(stored.generation),
        "metageneration": str(stored.metageneration),
        "size": str(stored.content.size),
        "crc32c": hashes["crc32c"],
        "md5Hash": hashes.get("md5"),
        "etag": stored.etag,
        "timeCreated": timestamp(stored.generation / 1e6),
        "updated": timestamp(stored.updated),
        **stored.attributes,
    }
    return {key: value for key, value in resource.items() if value}


def resource_hashes(resource: dict[str, Any]) -> dict[str, str]:
    fields = {"crc32c": "crc32c", "md5": "md5Hash"}
    return {name: resource[field] for name, field in fields.items() if resource.get(field)}


def insert_bucket(service: Service, request: Request) -> Reply:
    return _describe_bucket(service.create_bucket(str(request.json().get("name", ""))))


def get_bucket(service: Service, request: Request, bucket: str) -> Reply:
    return _describe_bucket(service.bucket(bucket))


def get_object(service: Service, request: Request, bucket: str, name: str) -> Reply:
    stored = _look_up(service.bucket(bucket), request, name)
    if request.query.get("alt") == "media":
        return download(request, stored)
    return json_reply(describe(request, stored))


def delete_object(service: Service, request: Request, bucket: str, name: str) -> Reply:
    service.bucket(bucket).delete(name, request.number("generation"), Conditions.of_query(request))
    return Reply(204)


def patch_object(service: Service, request: Request, bucket: str, name: str) -> Reply:
    home, patch = service.bucket(bucket), request.json()
    with home.lock:
        old = _look_up(home, request, name)
        fixed = {key: value for key, value in old.attributes.items() if key not in EDITABLE}
        edited = {key: patch.get(key, old.attributes.get(key)) for key in EDITABLE}
        if isinstance(patch.get("metadata"), dict):
            edited["metadata"] = old.attributes["metadata"] | patch["metadata"]
        return json_reply(describe(request, home.edit(old, make_attributes(edited) | fixed)))


def list_objects(service: Service, request: Request, bucket: str) -> Reply:
    entries = _entries(service.bucket(bucket), request.query)
    after = _decode_token(request.query.get("pageToken", ""))
    names = [name for name in entries if name > after]
    page = names[: min(request.number("maxResults") or _MAX_PAGE, _MAX_PAGE)]
    listing = {
        "kind": "storage#objects",
        "nextPageToken": len(page) < len(names) and _encode_token(page[-1]),
        "prefixes": [name for name in page if entries[name] is None],
        "items": [describe(request, stored) for name in page if (stored := entries[name])],
    }
    return json_reply({key: value for key, value in listing.items() if value})


def compose(service: Service, request: Request, bucket: str, name: str) -> Reply:
    home, body = service.bucket(bucket), request.json()
    sources, destination = body.get("sourceObjects") or [], body.get("destination") or {}
    if not 1 <= len(sources) <= _MAX_COMPOSE_SOURCES:
        raise invalid(f"Compose takes 1 to {_MAX_COMPOSE_SOURCES} sources, not {len(sources)}.")
    attributes = make_attributes(destination, request.query.get("kmsKeyName"))
    with home.lock:
        parts = [_compose_source(home, source) for source in sources]
        content = Content.join(part.content for part in parts)
        content.verify({"crc32c": destination["crc32c"]} if destination.get("crc32c") else {})
        attributes["componentCount"] = sum(p.attributes.get("componentCount", 1) for p in parts)
        stored = home.commit(name, content, attributes, Conditions.of_query(request))
        if body.get("deleteSourceObjects"):
            for source in {part.name for part in parts} - {name}:
                home.delete(source, None, Conditions())
    return json_reply(describe(request, stored))


def copy(
    service: Service, request: Request, bucket: str, name: str, to_bucket: str, to_name: str
) -> Reply:
    source = _copy_source(service.bucket(bucket), request, name)
    stored = _commit_copy(request, source, service.bucket(to_bucket), to_name)
    return json_reply(describe(request, stored))


def rewrite(
    service: Service, request: Request, bucket: str, name: str, to_bucket: str, to_name: str
) -> Reply:
    home, target = service.bucket(bucket), service.bucket(to_bucket)
    source = _copy_source(home, request, name)
    size = source.content.size
    progress = _Progress.resume(request, f"{bucket}/{name}\n{to_bucket}/{to_name}", source)
    done = min(progress.done + _rewrite_step(request, size), size)
    reply: dict[str, Any] = {
        "kind": "storage#rewriteResponse",
        "totalBytesRewritten": str(done),
        "objectSize": str(size),
        "done": done == size,
    }
    if done < size:
        reply["rewriteToken"] = dataclasses.replace(progress, done=done).token()
    else:
        reply["resource"] = describe(request, _commit_copy(request, source, target, to_name))
    return json_reply(reply)


@dataclasses.dataclass(frozen=True)
class _Progress:
    """What a rewrite token holds."""

    route: str
    generation: int
    done: int = 0

    @classmethod
    def resume(cls, request: Request, route: str, source: Object) -> "_Progress":
        if "rewriteToken" not in request.query:
            return cls(route, source.generation)
        fields = _decode_token(request.query["rewriteToken"]).rsplit("\n", 2)
        if len(fields) != 3 or fields[0] != route:
            raise invalid("The rewrite token is not one for this source and destination.")
        if int(fields[1]) != source.generation:
            raise Refusal(404, "NoSuchKey", f"No such object: {source.bucket}/{source.name}")
        return cls(route, source.generation, int(fields[2]))

    def token(self) -> str:
        return _encode_token(f"{self.route}\n{self.generation}\n{self.done}")


def _rewrite_step(request: Request, size: int) -> int:
    step = request.number("maxBytesRewrittenPerCall")
    if step and step % _MIB:
        raise invalid("maxBytesRewrittenPerCall must be a multiple of 1 MiB.")
    return step or max(_SMALLEST_REWRITE_STEP, -(-size // _MAX_REWRITE_STEPS))


def _copy_source(bucket: Bucket, request: Request, name: str) -> Object:
    conditions = Conditions.of_query(request, "ifSource")
    return bucket.get(name, request.number("sourceGeneration"), conditions)


def _commit_copy(request: Request, source: Object, bucket: Bucket, name: str) -> Object:
    """A copy inherits the source's metadata only if the request brings none at all."""
    resource = request.json()
    if not any(key in resource for key in EDITABLE):
        resource |= {key: source.attributes.get(key) for key in EDITABLE}
    attributes = make_attributes(resource, request.query.get("destinationKmsKeyName"))
    return bucket.commit(name, source.content, attributes, Conditions.of_query(request))


def _compose_source(bucket: Bucket, source: dict[str, Any]) -> Object:
    generation = source.get("generation")
    match = source.get("objectPreconditions", {}).get("ifGenerationMatch")
    return bucket.get(
        source.get("name", ""),
        None if generation is None else int(generation),
        Conditions(None if match is None else int(match)),
    )


def _look_up(bucket: Bucket, request: Request, name: str) -> Object:
    return bucket.get(name, request.number("generation"), Conditions.of_query(request))


def _entries(bucket: Bucket, query: dict[str, str]) -> dict[str, Object | None]:
    """A whole listing in order, with None for each common prefix."""
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
    start, end = query.get("startOffset", ""), query.get("endOffset")
    entries: dict[str, Object | None] = {}
    for stored in bucket.objects(prefix):
        if stored.name < start or (end and stored.name >= end):
            continue
        if delimiter and (cut := stored.name.find(delimiter, len(prefix))) >= 0:
            entries[stored.name[: cut + len(delimiter)]] = None
        else:
            entries[stored.name] = stored
    return entries


def _describe_bucket(bucket: Bucket) -> Reply:
    return json_reply(
        {
            "kind": "storage#bucket",
            "id": bucket.name,
            "name": bucket.name,
            "projectNumber": "1",
            "metageneration": "1",
            "location": "US-CENTRAL1",
            "locationType": "region",
            "storageClass": "STANDARD",
            "timeCreated": timestamp(bucket.created),
            "updated": timestamp(bucket.created),
        }
    )


def _encode_token(text: str) -> str:
    return base64.urlsafe_b64encode(text.encode(errors="replace")).decode()


def _decode_token(token: str) -> str:
    try:
        return base64.b64decode(token, b"-_", validate=True).decode()
    except ValueError:
        raise invalid(f"Invalid token {token!r}.") from None
