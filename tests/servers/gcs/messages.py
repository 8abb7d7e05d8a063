"""Requests, replies and refusals, in the dialects of both APIs."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable
from typing import Any
from xml.sax.saxutils import escape

from tests.servers.wire import Body, Headers

_XML_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"

# The JSON API's reason for each of the XML API's codes; the others are "invalid".
_REASONS = {
    "BucketAlreadyOwnedByYou": "conflict",
    "InternalError": "backendError",
    "InvalidRange": "requestedRangeNotSatisfiable",
    "MissingArgument": "required",
    "NoSuchBucket": "notFound",
    "NoSuchKey": "notFound",
    "NoSuchUpload": "notFound",
    "NotImplemented": "notImplemented",
    "ParseError": "parseError",
    "PreconditionFailed": "conditionNotMet",
}


@dataclasses.dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Headers
    body: Body

    @property
    def origin(self) -> str:
        """The server as the client addressed it, so that links lead back through any proxy."""
        return f"{self.headers.get('X-Forwarded-Proto', 'http')}://{self.headers.get('Host')}"

    def number(self, name: str) -> int | None:
        """A whole number from the query, or from a header if the name is one's."""
        text = (self.headers if name.startswith("x-goog-") else self.query).get(name)
        if text is not None and not re.fullmatch("[0-9]{1,19}", text):
            raise invalid(f"Invalid value for {name}: {text!r}")
        return None if text is None else int(text)

    def json(self) -> dict[str, Any]:
        return parse_json(self.body.read_all())


@dataclasses.dataclass
class Reply:
    """A body that is not bytes is sent by `send(socket)`, and brings its own Content-Length."""

    status: int = 200
    headers: dict[str, str] = dataclasses.field(default_factory=dict)
    body: bytes = b""
    send: Callable[[Any], None] | None = None


class Refusal(Exception):
    """An error reply, named by its code in the XML API."""

    def __init__(
        self, status: int, code: str, message: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message.encode(errors="backslashreplace").decode()
        self.headers = headers or {}

    def as_json(self) -> Reply:
        reason = _REASONS.get(self.code, "invalid")
        detail = {"message": self.message, "domain": "global", "reason": reason}
        error = {"code": self.status, "message": self.message, "errors": [detail]}
        return json_reply({"error": error}, self.status)

    def as_text(self) -> Reply:
        """Downloads through the JSON API report errors as a bare sentence."""
        headers = {"Content-Type": "text/html; charset=UTF-8", **self.headers}
        return Reply(self.status, headers, self.message.encode())

    def as_xml(self) -> Reply:
        # Google's client reads Details from every 400 that a part upload gets.
        fields = [("Code", self.code), ("Message", self.message), ("Details", self.message)]
        return _xml_document(f"<Error>{_elements(fields)}</Error>", self.status, self.headers)


def invalid(message: str) -> Refusal:
    return Refusal(400, "InvalidArgument", message)


def unsupported(request: Request) -> Refusal:
    return Refusal(501, "NotImplemented", f"This server lacks {request.method} {request.path}.")


def parse_json(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data or b"{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise Refusal(400, "ParseError", "Parse Error")
    return value


def json_reply(value: dict[str, Any], status: int = 200) -> Reply:
    headers = {"Content-Type": "application/json; charset=UTF-8"}
    return Reply(status, headers, json.dumps(value).encode())


def xml_reply(
    root: str, fields: Iterable[tuple[str, Any]], headers: dict[str, str] | None = None
) -> Reply:
    """A document of (tag, value) pairs, in which a list value holds further pairs."""
    text = f'<{root} xmlns="{_XML_NAMESPACE}">{_elements(fields)}</{root}>'
    return _xml_document(text, 200, headers or {})


def _xml_document(text: str, status: int, headers: dict[str, str]) -> Reply:
    body = f"<?xml version='1.0' encoding='UTF-8'?>{text}".encode()
    return Reply(status, {**headers, "Content-Type": "application/xml; charset=UTF-8"}, body)


def _elements(fields: Iterable[tuple[str, Any]]) -> str:
    return "".join(
        f"<{tag}>{_elements(value) if isinstance(value, list) else escape(str(value))}</{tag}>"
        for tag, value in fields
    )
