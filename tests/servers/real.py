"""A real service in the shape of a test server, reached as the user's environment says."""

import os
from typing import Any

from tests.servers.base import Server
from tests.servers.vendors import AzureServer, MultipartGcsServer, S3Server


class _Gcs(MultipartGcsServer):
    def client(self, endpoint: str | None = None) -> Any:
        from google.cloud import storage

        return storage.Client()


class _S3(S3Server):
    def client(self, endpoint: str | None = None) -> Any:
        import boto3

        return boto3.Session().client("s3")


class _Azure(AzureServer):
    def client(self, endpoint: str | None = None) -> Any:
        from azure.storage.blob import BlobServiceClient

        if not (text := os.environ.get("AZURE_STORAGE_CONNECTION_STRING")):
            raise ValueError("The contract on Azure needs AZURE_STORAGE_CONNECTION_STRING.")
        return BlobServiceClient.from_connection_string(text)


def server_of(url: str) -> Server:
    kinds = {kind.scheme: kind for kind in (_Gcs, _S3, _Azure)}
    if (kind := kinds.get(url.partition("://")[0])) is None:
        raise ValueError(f"{url} does not start with gs://, s3:// or az://.")
    server = kind("real", 0, 0)
    if kind is _Gcs:
        server.endpoint = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")
    return server
