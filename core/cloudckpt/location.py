"""What a URL or path names. Object names are literal: nothing is decoded or normalised."""

import os
import re
from dataclasses import dataclass, replace

Url = str | os.PathLike[str]

SCHEMES = {"gs": "gs", "gcs": "gs", "s3": "s3", "az": "az", "abfs": "az", "abfss": "az"}

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(//?)(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]*")
# Only Azure's own hosts, since the URL decides where the credentials are sent.
_AZURE_ACCOUNT = re.compile(
    r"@[a-z0-9]+\.(dfs|blob)\.core\.(windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)$"
)


@dataclass(frozen=True)
class Location:
    """An object or folder. On a disk the scheme is `file` and the key is the absolute path."""

    scheme: str
    bucket: str
    key: str

    def __str__(self) -> str:
        return self.key if self.is_local else f"{self.scheme}://{self.bucket}/{self.key}"

    @property
    def is_local(self) -> bool:
        return self.scheme == "file"

    @property
    def name(self) -> str:
        return self.key.removesuffix("/").rpartition("/")[2]

    @property
    def prefix(self) -> str:
        """What the keys inside this folder start with."""
        return self.key if self.key.endswith("/") or not self.key else self.key + "/"

    @property
    def is_folder_name(self) -> bool:
        """Whether it is plain, without asking a server, that this is a folder."""
        return self.key == self.prefix or (self.is_local and os.path.isdir(self.key))

    @property
    def parent(self) -> "Location":
        folder, slash, _ = self.key.removesuffix("/").rpartition("/")
        return self.at(folder + slash)

    def at(self, key: str) -> "Location":
        return replace(self, key=key)

    def holds(self, other: "Location") -> bool:
        """Whether `other` is this very object, or lies inside this folder."""
        if (self.scheme, self.bucket) != (other.scheme, other.bucket):
            return False
        return other.key == self.key or other.key.startswith(self.prefix)


def is_bucket_url(url: object) -> bool:
    if not isinstance(url, str | os.PathLike):
        return False
    match = _SCHEME.fullmatch(os.fsdecode(url))
    return match is not None and match[1].lower() in SCHEMES


def parse(url: Url) -> Location:
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"Expected a URL or a path, got {type(url).__name__}.")
    text = os.fsdecode(url)
    match = _SCHEME.fullmatch(text)
    if match is None:
        return _local(text)
    scheme, slashes, rest = match[1].lower(), match[2], match[3]
    # One slash is accepted because pathlib and os.path.normpath leave "s3:/bucket/key".
    if scheme in SCHEMES:
        return _remote(SCHEMES[scheme], rest)
    if scheme == "file":
        return _local(re.sub("^localhost/", "/", rest) if slashes == "//" else "/" + rest)
    if slashes == "/":
        return _local(text)
    known = ", ".join(f"{name}://" for name in dict.fromkeys(SCHEMES.values()))
    raise ValueError(
        f"Cannot use {redact(text)}: the scheme {scheme}:// is unknown. "
        f"Use {known} or a local path."
    )


def stays_inside(relative: str) -> bool:
    """Whether a name from a bucket or an archive is, as it stands, a path inside a folder."""
    return "\0" not in relative and not {"", ".", ".."} & set(relative.split("/"))


def redact(text: str) -> str:
    """Drop what may be a secret from the URLs in a text: passwords and query strings."""
    text = re.sub(r"(?<=://)[^/:\s]*:\S*@", "", text)  # A password may hold `/` and `@`.
    return re.sub(r"\?[\w%-]+=[^\s\"']*", "?...", text)


def _remote(scheme: str, rest: str) -> Location:
    bucket, _, key = rest.partition("/")
    if not _BUCKET.fullmatch(_AZURE_ACCOUNT.sub("", bucket) if scheme == "az" else bucket):
        raise ValueError(
            f"Cannot use {redact(f'{scheme}://{rest}')}: it does not start with a bucket's name. "
            f"Write it as {scheme}://bucket/name."
        )
    try:
        key.encode()
    except UnicodeEncodeError:
        raise ValueError(
            f"Cannot use {scheme}://{rest!a}: object names must be valid Unicode. Rename it."
        ) from None
    return Location(scheme, bucket, key)


def _local(path: str) -> Location:
    if not path or "\0" in path:
        raise ValueError(f"Cannot use {path!r} as a path. Give a URL or a file's path.")
    folder, name = os.path.split(os.path.expanduser(path))
    if name in (".", ".."):
        folder, name = os.path.join(folder, name), ""
    # A link in last place stays unresolved: saving over it must not overwrite its target.
    return Location("file", "", os.path.join(os.path.realpath(folder), name))
