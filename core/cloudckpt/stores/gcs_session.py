"""Authorised requests to Google Cloud Storage, and the reading of its errors."""

import functools
import html
import json
import os
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

import google.auth.exceptions
import requests
import urllib3
from google.auth.credentials import AnonymousCredentials
from google.auth.transport.requests import Request
from google.cloud import storage

from cloudckpt.options import Options
from cloudckpt.stores import attempt, failures, http
from cloudckpt.stores.base import USER_AGENT

_PERMISSIONS = {
    "objects.get": "storage.objects.get",
    "objects.list": "storage.objects.list",
    "objects.delete": "storage.objects.delete",
    "objects.insert": "storage.objects.create, and storage.objects.delete to overwrite",
    "objects.rewrite": "storage.objects.get on the source and storage.objects.create on the target",
    "multipartUploads.create": "storage.multipartUploads.create and storage.objects.create",
    "multipartUploads.list": "storage.multipartUploads.list",
    "multipartUploads.abort": "storage.multipartUploads.abort",
}
_SIGN_IN = (
    "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, "
    "or pass a client in Options."
)


class Session:
    """Makes one request at a time through the credentials and transport of a `storage.Client`."""

    def __init__(self, bucket: str, options: Options) -> None:
        self._bucket = bucket
        try:
            client = _client(options)
            self._http = _own_transport(client._http)
        except google.auth.exceptions.GoogleAuthError as error:
            raise _auth_failure(error) from None
        self.endpoint: str = client.api_endpoint.rstrip("/")
        self._headers = {**getattr(client, "_extra_headers", {}), "User-Agent": USER_AGENT}
        if options.requester_pays:
            project = self._headers["x-goog-user-project"] = _billed_project(options, client)
            # Credentials write their own quota project over that header.
            credentials: Any = getattr(self._http, "credentials", None)
            if getattr(credentials, "quota_project_id", None) not in (None, project):
                self._http.credentials = credentials.with_quota_project(project)

    def request(
        self,
        operation: str,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        accept: Container[int] = (),
        **arguments: Any,
    ) -> Any:
        """Raises for every status above 299 that `accept` does not hold."""
        try:
            response = self._http.request(
                method,
                url,
                headers={**self._headers, **(headers or {})},
                timeout=attempt.current.get().timeout,
                allow_redirects=False,
                **arguments,
            )
            if response.status_code < 300 or response.status_code in accept:
                return response
            raise self.failure(operation, response)
        except google.auth.exceptions.GoogleAuthError as error:
            raise _auth_failure(error) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise http.connection_failure(error) from None

    def failure(self, operation: str, response: Any) -> failures.StoreFailure:
        status, text = response.status_code, _error_text(response)
        answer = f"{status} {text}".strip()
        if status == 401:
            return failures.Denied(f"the credentials were refused ({answer}). {_SIGN_IN}")
        if status == 403:
            return failures.denied(operation, answer, _PERMISSIONS[operation])
        if status == 404 and "NoSuchUpload" in text:
            return failures.UploadGone()
        if status == 404:
            no_bucket = text.startswith(("NoSuchBucket", "The specified bucket does not exist"))
            if no_bucket or operation in ("objects.list", "objects.insert"):
                return failures.MissingBucket(self._bucket)
            return failures.Missing()
        if status == 412:
            return failures.Changed()
        if status == 400 and re.search("BadDigest|CrcMismatch|CRC32C", text, re.IGNORECASE):
            return failures.Damaged(f"the upload was damaged on its way ({answer})")
        if status == 400 and "requester pays" in text.lower():
            return failures.Denied(f"{answer} Set Options.requester_pays to the project to bill.")
        if status == 400 and re.search("object ?name", text, re.IGNORECASE):
            return failures.Invalid(f"GCS does not allow this name ({answer}). Choose another.")
        failure = failures.by_status(status, answer)
        # The JSON or XML in the body of a POST has no checksum.
        unchecked = status == 400 and response.request.method == "POST"
        return failures.Suspect(str(failure)) if unchecked else failure


def parsed(response: Any, read: Callable[[Any], Any]) -> Any:
    """Apply `read` to a JSON reply. One that makes no sense was damaged, and is asked for again."""
    try:
        return read(json.loads(response.content))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise failures.Transient("the server's reply could not be understood") from None


def xml_field(text: str, name: str) -> str | None:
    match = re.search(f"<{name}>([^<]*)</{name}>", text)
    return html.unescape(match[1]) if match else None


def portable(client: Any) -> Callable[[], Any]:
    return functools.partial(
        storage.Client,
        project=client.project,
        credentials=client._credentials,
        client_options={"api_endpoint": client.api_endpoint},
        extra_headers=getattr(client, "_extra_headers", {}),
    )


def _client(options: Options) -> Any:
    if options.client is not None:
        return options.client() if callable(options.client) else options.client
    # No project is needed to use a bucket, and None stops the SDK from insisting on one.
    arguments: dict[str, Any] = {} if options.requester_pays is True else {"project": None}
    if options.endpoint:
        arguments["client_options"] = {"api_endpoint": options.endpoint}
        if options.endpoint.startswith("http://"):  # A token is never sent in the clear.
            arguments = {"project": os.environ.get("GOOGLE_CLOUD_PROJECT"), **arguments}
            arguments["credentials"] = AnonymousCredentials()  # type: ignore[no-untyped-call]
    try:
        return storage.Client(**arguments)
    except OSError as error:
        raise failures.Invalid(f"{error} Set Options.requester_pays to a project.") from None


def _own_transport(session: Any) -> Any:
    twin = http.with_own_pool(session)
    # Tokens are fetched through a second session, which a forked child must not share either.
    refresher: Any = getattr(session, "_auth_request", None)
    if type(refresher) is Request and refresher.session is not None:
        twin._auth_request = Request(http.with_own_pool(refresher.session))
    return twin


def _billed_project(options: Options, client: Any) -> str:
    project = client.project if options.requester_pays is True else options.requester_pays
    if not project:
        raise failures.Invalid("no project is known to bill. Name one in Options.requester_pays.")
    return str(project)


def _auth_failure(error: Exception) -> failures.StoreFailure:
    if isinstance(error, google.auth.exceptions.TransportError) or getattr(
        error, "retryable", False
    ):
        return failures.Transient(f"the credentials could not be refreshed ({error})")
    return failures.Denied(f"there are no usable Google credentials ({error}). {_SIGN_IN}")


def _error_text(response: Any) -> str:
    try:
        return str(response.json()["error"]["message"])[:300]
    except (ValueError, KeyError, TypeError):
        found = (xml_field(response.text, name) for name in ("Code", "Message", "Details"))
        return (": ".join(filter(None, found)) or response.text.strip() or response.reason)[:300]
