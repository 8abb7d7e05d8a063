"""Listing S3's multipart uploads. A page's token holds the arguments of its request."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote_plus

from cloudckpt.stores.s3_client import Client, understood
from cloudckpt.stores.unfinished import Unfinished, UnfinishedPage


@understood()
def fetch(client: Client, prefix: str, page: str | None) -> UnfinishedPage:
    params = json.loads(page) if page else {"Prefix": prefix}
    reply = _ask(client, **params)
    uploads = [upload for upload in _uploads(reply) if upload.key.startswith(prefix)]
    if reply["ResponseMetadata"]["HTTPHeaders"].get("server", "").startswith("MinIO"):
        # MinIO reads a prefix as one exact key. Without one it lists the uploads of all its
        # buckets, so each key is then looked up in ours.
        if params["Prefix"]:
            return UnfinishedPage([], json.dumps({"Prefix": ""}))
        keys = sorted({upload.key for upload in uploads})
        uploads = [upload for key in keys for upload in _uploads(_ask(client, Prefix=key))]
    if not reply["IsTruncated"]:
        return UnfinishedPage(uploads, None)
    params["KeyMarker"] = _decoder(reply)(reply["NextKeyMarker"])
    params["UploadIdMarker"] = reply["NextUploadIdMarker"]
    return UnfinishedPage(uploads, json.dumps(params))


def _ask(client: Client, **params: str) -> Any:
    # Without the encoding, one name with a control character makes the whole reply invalid XML.
    return client.call("list_multipart_uploads", EncodingType="url", **params)


def _uploads(reply: Any) -> list[Unfinished]:
    return [
        Unfinished(_decoder(reply)(item["Key"]), item["UploadId"], item["Initiated"].timestamp())
        for item in reply.get("Uploads", ())
    ]


def _decoder(reply: Any) -> Callable[[str], str]:
    return unquote_plus if reply.get("EncodingType") == "url" else str
