"""Authorised requests to Azure Blob Storage, and the reading of its errors."""

import functools
import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import requests
import urllib3
from azure.core import exceptions as errors
from azure.core.pipeline.transport import HttpRequest, RequestsTransport
from azure.storage.blob import BlobServiceClient

from cloudckpt.extras import require
from cloudckpt.options import Options
from cloudckpt.stores import attempt, failures, http
from cloudckpt.stores.base import USER_AGENT

_API_VERSION = "2021-12-02"
_SIGN_IN = (
    "Set AZURE_STORAGE_CONNECTION_STRING, or set AZURE_STORAGE_ACCOUNT_NAME and sign in with "
    "`az login` or a managed identity, or pass a client in Options."
)


class Refused(failures.StoreFailure):
    """An error that has no general meaning, but may have one for the caller."""


class Session:
    """Makes one request at a time through the SDK's pipeline, which signs it."""

    def __init__(self, bucket: str, options: Options) -> None:
        self.container, _, self._host = bucket.partition("@")
        self._options = options
        self._lock = threading.Lock()
        self._client = self._build()

    def url(self, container: str, key: str = "", **query: str) -> str:
        base = urlsplit(str(self._client.url))
        path = f"{base.path.rstrip('/')}/{container}" + (f"/{quote(key)}" if key else "")
        parameters = "&".join(filter(None, [base.query, urlencode(query, quote_via=quote)]))
        return base._replace(path=path, query=parameters).geturl()

    def request(
        self,
        operation: str,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: http.Body | None = None,
        *,
        stream: bool = False,
    ) -> Any:
        """Gives the `requests` response, or raises for every status above 299."""
        request = HttpRequest(method, url, {"x-ms-version": _API_VERSION, **(headers or {})})
        if method == "PUT":
            request.headers["Content-Length"] = str(len(body or ()))
            request.data = body or None  # type: ignore[assignment]
        client, timeout = self._client, attempt.current.get().timeout
        try:
            reply = client._pipeline.run(
                request, stream=True, connection_timeout=timeout, read_timeout=timeout
            ).http_response.internal_response
            if reply.status_code >= 300 or not stream:
                _ = reply.content  # Reading the body frees the connection.
        except errors.ClientAuthenticationError as error:
            cause = str(error).strip().partition("\n")[0]
            raise failures.Denied(
                f"there are no usable Azure credentials ({cause}). {_SIGN_IN}"
            ) from None
        except (
            errors.AzureError,
            requests.RequestException,
            urllib3.exceptions.HTTPError,
        ) as error:
            raise http.connection_failure(error) from None
        if reply.status_code < 300:
            return reply
        failure = self._failure(operation, reply)
        if isinstance(failure, failures.Expired):
            with self._lock:
                if client is self._client:  # A new pipeline asks the credential for a new token.
                    self._client = self._build()
        raise failure

    def _build(self) -> Any:
        """A client with the given one's address and credential, and our own pool and no retries."""
        given = self._options.client
        try:
            if given is None:
                given = _from_environment(self._options.endpoint, self._host)
            given = given() if callable(given) else given
        except ValueError as error:
            raise failures.Invalid(
                f"the Azure settings are invalid ({error}). {_SIGN_IN}"
            ) from None
        account = self._host.partition(".")[0]
        if account and given.account_name not in (None, account):
            raise failures.Invalid(
                f"the credentials are for the account {given.account_name!r}. "
                f"Pass a client for {account!r} in Options."
            )
        url, credential, verify = _recipe(given)
        session = http.with_own_pool(requests.Session())
        return BlobServiceClient(
            url,
            credential,
            transport=RequestsTransport(session=session, connection_verify=verify),
            user_agent=USER_AGENT,
            retry_total=0,
        )

    def _failure(self, operation: str, reply: Any) -> failures.StoreFailure:
        status, code = reply.status_code, reply.headers.get("x-ms-error-code", "")
        answer = f"{status} {code or reply.reason}"
        if status == 401 or (status == 403 and re.search("expir|time frame", reply.text)):
            return failures.Expired(f"the credentials were refused ({answer}). {_SIGN_IN}")
        if status == 403 and code != "CannotVerifyCopySource":
            role = "Reader" if operation.startswith(("Get", "List")) else "Contributor"
            return failures.denied(operation, answer, f"the role Storage Blob Data {role}")
        if code == "ContainerNotFound" or (status == 404 and operation == "List Blobs"):
            return failures.MissingBucket(self.container)
        if code == "Md5Mismatch" or (status == 400 and "contentMD5 doesn't match" in reply.text):
            return failures.Damaged(f"the upload was damaged on its way ({answer})")
        if code == "InvalidBlockList":
            return failures.UploadGone()
        if code == "PendingCopyOperation":
            return failures.Transient("another copy to this name is still running")
        if status == 404 and operation != "Copy Blob":
            return failures.Missing()
        if status == 412 and operation == "Get Blob":
            return failures.Changed()
        failure = failures.by_status(status, answer)
        return failure if isinstance(failure, failures.Transient) else Refused(str(failure))


def portable(client: Any) -> Callable[[], Any]:
    url, credential, verify = _recipe(client)
    return functools.partial(BlobServiceClient, url, credential, connection_verify=verify)


def _recipe(client: Any) -> tuple[str, Any, Any]:
    if not isinstance(client, BlobServiceClient):
        raise failures.Invalid(
            f"Options.client is a {type(client).__name__}. Pass a BlobServiceClient."
        )
    credential = client.credential
    if hasattr(credential, "account_key"):
        credential = {
            "account_name": credential.account_name,
            "account_key": credential.account_key,
        }
    settings = getattr(client._pipeline._transport, "connection_config", None)
    return client.url, credential, getattr(settings, "verify", True)


def _from_environment(endpoint: str | None, host: str) -> Any:
    if connection := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        client = BlobServiceClient.from_connection_string(connection)
        if not endpoint:
            return client
        ours, (url, credential, _) = urlsplit(endpoint), _recipe(client)
        theirs = urlsplit(url)
        moved = ours._replace(
            path=ours.path.strip("/") or theirs.path, query=ours.query or theirs.query
        )
        return BlobServiceClient(moved.geturl(), credential)
    account = host.partition(".")[0] or _variable("ACCOUNT_NAME", "ACCOUNT")
    if not endpoint and not account:
        raise failures.Denied(f"no Azure storage account is configured. {_SIGN_IN}")
    host = host.replace(".dfs.", ".blob.") or f"{account}.blob.core.windows.net"
    url = endpoint or f"https://{host}"
    return BlobServiceClient(url, None if urlsplit(url).query else _credential(account))


def _credential(account: str) -> Any:
    if key := _variable("ACCOUNT_KEY", "KEY"):
        return {"account_name": account, "account_key": key} if account else key
    if signature := _variable("SAS_TOKEN"):
        return signature
    require("azure", "Signing in to Azure without a key", "azure.identity")
    from azure.identity import DefaultAzureCredential

    return DefaultAzureCredential()


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), "")
